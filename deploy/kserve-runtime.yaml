# Set the image, apply this in your models' namespace, and give an InferenceService
# `runtime: tritoncore`. Its storageUri must hold a model repository.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: tritoncore
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  protocolVersions: [v2, grpc-v2]
  # None selects itself, so that installing this runtime moves no existing service onto it.
  supportedModelFormats:
    - {name: triton, version: "2", autoSelect: false}
    - {name: onnx, version: "1", autoSelect: false}
    # Needs the GPU image, and an nvidia.com/gpu limit.
    - {name: tensorrt, version: "10", autoSelect: false}
  containers:
    - name: kserve-container
      image: tritoncore:0.1.0-cpu
      args:
        - serve
        - --model-repository=/mnt/models
        - --http-port=8080
        - --grpc-port=9000
        # A quarter of the memory limit.
        - --max-held-bytes=536870912
        # Within Kubernetes's default grace period of 30 s.
        - --exit-delay-secs=5
        - --exit-timeout-secs=25
      # The ports open before the models load, so KServe's default TCP probe would pass too early.
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 5
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        initialDelaySeconds: 10
        timeoutSeconds: 5
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "1", memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
