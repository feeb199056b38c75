image:
  # Where you pushed the image that you built from deploy/Dockerfile.cpu or Dockerfile.gpu.
  repository: tritoncore
  # Empty is the chart's appVersion, followed by -cpu, or by -gpu when `gpus` is set.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Set one of the two.
models:
  # An s3://, gs:// or as:// address. Credentials come from `envFrom` or the service account.
  uri: ""
  # A volume source, mounted read-only at /models: {persistentVolumeClaim: {claimName: models}}
  volume: {}

# A Secret whose entry `key` holds API keys, one on each line. Both ports then require one of them.
# Pods follow changes to the Secret without a restart.
apiKeys:
  secretName: ""
  key: keys

# More flags for `tritoncore serve`.
args: []
env: []
envFrom: []
volumes: []
volumeMounts: []

# Ignored while autoscaling is on.
replicas: 2
# For each replica.
gpus: 0
gpuResourceName: nvidia.com/gpu
# Thread pools are sized from the CPU limit. Without one they are sized for the whole node.
resources:
  requests: {cpu: "2", memory: 2Gi}
  limits: {cpu: "2", memory: 4Gi}
# Requests are refused while this many of their bytes are held. Keep it well below the memory limit.
maxHeldBytes: 1073741824

shutdown:
  # A pod that is told to stop serves on for this long, while load balancers drop it. In the last
  # third it tells its clients to reconnect.
  delaySeconds: 10
  # The whole shutdown, delay included. Make it longer than the delay plus your longest request.
  timeoutSeconds: 60

probes:
  # HTTPS if `args` turn on TLS.
  scheme: HTTP
  # The key's header, if `args` restrict the health API.
  httpHeaders: []

autoscaling:
  # Needs Prometheus, and its adapter with the rule in deploy/prometheus-adapter.yaml.
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # Pending plus unfinished requests for each replica, summed over its models.
  targetOpenRequests: 16
  scaleDownWindowSeconds: 300

service:
  type: ClusterIP
  annotations: {}

# For the Prometheus Operator. Pods always have the prometheus.io annotations.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}

serviceAccountAnnotations: {}
podAnnotations: {}
runtimeClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
