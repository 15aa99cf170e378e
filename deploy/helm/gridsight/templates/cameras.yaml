{{- if .Values.shards }}
{{- $cameras := dict "top" . "role" "cameras" -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-cameras
  labels: {{- include "gridsight.labels" $cameras | nindent 4 }}
spec:
  replicas: {{ .Values.shards }}
  serviceName: {{ .Release.Name }}-cameras
  # One dead board, or one engine build, holds up no other shard.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "gridsight.labels" $cameras | nindent 6 }}
  template: {{- include "gridsight.pod" $cameras | nindent 4 }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.storage.size | quote }}}
---
# It gives each shard a name of its own, as each knows only its own cameras.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-cameras
  labels: {{- include "gridsight.labels" $cameras | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "gridsight.labels" $cameras | nindent 4 }}
  ports: [{name: http, port: 8000, targetPort: http}]
{{- else if .Values.settings.cameras }}
{{- fail "settings lists cameras, so set shards to the number of pods that split them" }}
{{- end }}
