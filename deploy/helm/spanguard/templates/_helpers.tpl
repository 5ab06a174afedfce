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

{{/* The bytes in a size, as the hop or Kubernetes writes it: 512MiB, 0.5 GB, 4Gi or 1e9. */}}
{{- define "spanguard.bytes" -}}
{{- $text := toString . | lower | nospace | trimSuffix "b" -}}
{{- $unit := regexFind "[kmgt]i?$" $text -}}
{{- $units := dict "" 1 "k" 1e3 "m" 1e6 "g" 1e9 "t" 1e12 "ki" 0x1p10 "mi" 0x1p20 "gi" 0x1p30 "ti" 0x1p40 -}}
{{- mulf (trimSuffix $unit $text) (get $units $unit) | int64 -}}
{{- end }}

{{/* Fails unless a limit of the hop's is below what the pod is given. */}}
{{- define "spanguard.fits" -}}
{{- $limit := get .values.settings .setting | default .fallback -}}
{{- range .values.extraEnv -}}
{{- if and .value (eq .name (printf "SPANGUARD_%s" (upper $.setting))) }}{{ $limit = .value }}{{ end -}}
{{- end -}}
{{- if and .room (ge (include "spanguard.bytes" $limit | int64) (include "spanguard.bytes" .room | int64)) -}}
{{- fail (printf "%s (%v) must be below %s (%v)" .setting $limit .named .room) -}}
{{- end -}}
{{- end }}
