{{- range list "host" "port" "shard" "api_key" }}
{{- if hasKey $.Values.settings . }}
{{- fail (printf "the chart decides settings.%s; use service, shards and keySecret" .) }}
{{- end }}
{{- end -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-settings
data:
  {{- range list "api" "cameras" }}
  {{ . }}: {{ include "gridsight.settings" (dict "top" $ "role" .) | b64enc | quote }}
  {{- end }}
{{- if not .Values.keySecret }}
{{- $name := print .Release.Name "-key" }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
data:
  # Made once: an upgrade keeps it.
  api-key: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "api-key" (randAlphaNum 43 | b64enc) | quote }}
{{- end }}
