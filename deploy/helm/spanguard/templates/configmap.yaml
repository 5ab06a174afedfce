{{- $downstream := or .Values.settings.forward (eq .Values.settings.mode "observe") }}
{{- range .Values.extraEnv }}
{{- $downstream = or $downstream (regexMatch "^(SPANGUARD_FORWARD|OTEL_EXPORTER_OTLP_(TRACES_)?ENDPOINT)$" .name) }}
{{- end }}
{{- if not $downstream }}
{{- fail "set settings.forward to the next hop's URL, or settings.mode to observe" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "spanguard.name" . }}
  labels: {{- include "spanguard.labels" . | nindent 4 }}
data:
  spanguard.yaml: {{ toYaml .Values.settings | quote }}
