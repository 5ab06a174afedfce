{{- $downstream := or .Values.settings.forward (eq .Values.settings.mode "observe") }}
{{- range .Values.extraEnv }}
{{- $downstream = or $downstream (regexMatch "^(SPANGUARD_FORWARD|OTEL_EXPORTER_OTLP_(TRACES_)?ENDPOINT)$" .name) }}
{{- end }}
{{- if not $downstream }}
{{- fail "set settings.forward to the next hop's URL, or settings.mode to observe" }}
{{- end }}
{{- $store := .Values.secrets.store }}
{{- range .Values.extraEnv }}
{{- $store = or $store (eq .name "SPANGUARD_STORE") }}
{{- end }}
{{- if and (gt (int .Values.replicas) 1) (not $store) }}
{{- fail "set secrets.store to a PostgreSQL URL: without it, replicas call each other's spans lost" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "spanguard.name" . }}
  labels: {{- include "spanguard.labels" . | nindent 4 }}
data:
  spanguard.yaml: {{ toYaml .Values.settings | quote }}
  {{- with .Values.collector.config }}
  collector.yaml: {{ quote . }}
  {{- end }}
