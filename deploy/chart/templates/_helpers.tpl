{{- define "tritoncore.name" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" | quote -}}
{{- end -}}

{{- define "tritoncore.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "tritoncore.labels" -}}
{{ include "tritoncore.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Takes a list: the root context, and "live" or "ready". */}}
{{- define "tritoncore.probe" -}}
{{- $probes := (first .).Values.probes -}}
httpGet:
  path: /v2/health/{{ last . }}
  port: http
  scheme: {{ $probes.scheme }}
  httpHeaders: {{ toJson $probes.httpHeaders }}
timeoutSeconds: 5
{{- end -}}
