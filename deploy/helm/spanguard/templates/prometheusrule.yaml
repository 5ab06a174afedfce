{{- if .Values.prometheusRule.enabled }}
{{- $values := .Values.prometheusRule }}
{{- /* The file is a link to deploy/prometheus/rules.yaml. `helm package` puts in its content. */}}
{{- $groups := (.Files.Get "files/rules.yaml" | fromYaml).groups | required "files/rules.yaml holds no rules" }}
{{- $numbers := dict "spanguard:objective:ratio" $values.objective "spanguard:minimum_missing:calls" $values.minimumMissingCalls "spanguard:whole_runs_objective:ratio" ($values.wholeRunsObjective | default 0.99) }}
{{- $owners := list "tenant" }}
{{- range regexFindAll "[^\\s,\\[\\]]+" (.Values.settings.owner_attributes | default "team" | toString) -1 }}
{{- $owners = append $owners (regexReplaceAll "\\W" . "_") }}
{{- end }}
{{- range $group := $groups }}
{{- range $rule := $group.rules }}
{{- $_ := set $rule "expr" (replace "tenant, team" (join ", " $owners) $rule.expr) }}
{{- with get $numbers ($rule.record | default "") }}
{{- $_ := set $rule "expr" (printf "vector(%v)" .) }}
{{- end }}
{{- with $rule.annotations }}
{{- range $name, $text := . }}
{{- $_ := set $rule.annotations $name ($text | replace " team=%q" (printf " %s=%%q" (last $owners)) | replace "$labels.team" (print "$labels." (last $owners))) }}
{{- end }}
{{- if $values.runbookUrl }}
{{- $_ := set . "runbook_url" (replace "docs/runbooks.md" $values.runbookUrl .runbook_url) }}
{{- end }}
{{- if and $values.pageUrl .findings_url }}
{{- $_ := set . "findings_url" (replace "http://localhost:9464" (trimSuffix "/" $values.pageUrl) .findings_url) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "spanguard.name" . }}
  labels:
    {{- include "spanguard.labels" . | nindent 4 }}
    {{- with $values.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
