apiVersion: v1
kind: Service
metadata:
  name: {{ include "tritoncore.name" . }}
  labels: {{- include "tritoncore.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "tritoncore.selector" . | nindent 4 }}
  # Metrics are scraped from each pod, never through the service.
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
