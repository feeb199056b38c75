{{- $models := .Values.models }}
{{- $shutdown := .Values.shutdown }}
{{- if eq (empty $models.uri) (empty $models.volume) }}
{{- fail "set either models.uri or models.volume" }}
{{- end }}
{{- if ge (int $shutdown.delaySeconds) (int $shutdown.timeoutSeconds) }}
{{- fail "shutdown.delaySeconds must be less than shutdown.timeoutSeconds, which includes it" }}
{{- end }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- $tag := printf "%s-cpu" .Chart.AppVersion }}
{{- if int .Values.gpus }}
{{- $resources = merge (dict "limits" (dict .Values.gpuResourceName (int .Values.gpus))) $resources }}
{{- $tag = printf "%s-gpu" .Chart.AppVersion }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tritoncore.name" . }}
  labels: {{- include "tritoncore.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "tritoncore.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tritoncore.labels" . | nindent 8 }}
      {{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" "8002" }}
      annotations: {{ merge (dict) .Values.podAnnotations $scrape | toJson }}
    spec:
      serviceAccountName: {{ include "tritoncore.name" . }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add (int $shutdown.timeoutSeconds) 5 }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      containers:
        - name: tritoncore
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default $tag | toString) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - {{ printf "--model-repository=%s" ($models.uri | default "/models") | toJson }}
            - --exit-delay-secs={{ int $shutdown.delaySeconds }}
            - --exit-timeout-secs={{ int $shutdown.timeoutSeconds }}
            - --max-held-bytes={{ int64 .Values.maxHeldBytes }}
            {{- if .Values.apiKeys.secretName }}
            - --api-key-file=/etc/tritoncore/api-keys/keys
            {{- end }}
            {{- range .Values.args }}
            - {{ toString . | toJson }}
            {{- end }}
          env: {{ toJson .Values.env }}
          envFrom: {{ toJson .Values.envFrom }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # The ports answer while models load, so a slow load needs no longer start-up probe.
          startupProbe: {{- include "tritoncore.probe" (list . "live") | nindent 12 }}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe: {{- include "tritoncore.probe" (list . "live") | nindent 12 }}
            periodSeconds: 10
            failureThreshold: 3
          readinessProbe: {{- include "tritoncore.probe" (list . "ready") | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 2
          resources: {{ toJson $resources }}
          securityContext: {{ toJson .Values.securityContext }}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            {{- if $models.volume }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- if .Values.apiKeys.secretName }}
            # The whole folder, since a subPath would never be updated.
            - {name: api-keys, mountPath: /etc/tritoncore/api-keys, readOnly: true}
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        # The home folder too: downloaded models, unpacked environments and built plans go here.
        - {name: scratch, emptyDir: {}}
        {{- with $models.volume }}
        - {{ merge (dict "name" "models") . | toJson }}
        {{- end }}
        {{- with .Values.apiKeys.secretName }}
        - name: api-keys
          secret:
            secretName: {{ quote . }}
            items: [{key: {{ quote $.Values.apiKeys.key }}, path: keys}]
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
