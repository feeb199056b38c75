{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "tritoncore.name" . }}
  labels: {{- include "tritoncore.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "tritoncore.name" . }}
  minReplicas: {{ int .Values.autoscaling.minReplicas }}
  maxReplicas: {{ int .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: tritoncore_open_requests}
        target:
          type: AverageValue
          averageValue: {{ quote .Values.autoscaling.targetOpenRequests }}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: {{ int .Values.autoscaling.scaleDownWindowSeconds }}
{{- end }}
