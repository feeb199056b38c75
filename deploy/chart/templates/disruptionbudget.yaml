apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tritoncore.name" . }}
  labels: {{- include "tritoncore.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "tritoncore.selector" . | nindent 6 }}
