{{- if .Values.replicas }}
{{- $api := dict "top" . "role" "api" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-api
  labels: {{- include "gridsight.labels" $api | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  {{- if .Values.gpus }}
  # An extra pod would wait for ever where every GPU is taken.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels: {{- include "gridsight.labels" $api | nindent 6 }}
  template: {{- include "gridsight.pod" $api | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "gridsight.labels" $api | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "gridsight.labels" $api | nindent 4 }}
  ports: [{name: http, port: {{ .Values.service.port }}, targetPort: http}]
{{- end }}
