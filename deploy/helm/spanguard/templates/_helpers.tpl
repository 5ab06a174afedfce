{{/* Short enough for the suffixes that a StatefulSet adds to its pods' labels. */}}
{{- define "spanguard.name" -}}
{{- $name := ternary .Release.Name (printf "%s-spanguard" .Release.Name) (contains "spanguard" .Release.Name) -}}
{{- $name | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "spanguard.selector" -}}
app.kubernetes.io/name: spanguard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "spanguard.labels" -}}
{{ include "spanguard.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "spanguard.scheme" -}}
{{ if .Values.settings.tls_cert }}https{{ else }}http{{ end }}
{{- end }}

{{- define "spanguard.otlpPorts" -}}
- {name: otlp-grpc, port: 4317, appProtocol: grpc}
- {name: otlp-http, port: 4318}
{{- end }}
