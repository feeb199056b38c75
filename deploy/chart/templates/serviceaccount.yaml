apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "tritoncore.name" . }}
  labels: {{- include "tritoncore.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccountAnnotations }}
