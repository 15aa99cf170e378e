{{/* Each takes (dict "top" $ "role" "api" or "cameras"). */}}

{{- define "gridsight.labels" -}}
app.kubernetes.io/name: gridsight
app.kubernetes.io/instance: {{ .top.Release.Name | quote }}
app.kubernetes.io/component: {{ .role }}
{{- end }}

{{- define "gridsight.settings" -}}
{{- $settings := .top.Values.settings }}
{{- toYaml (eq .role "api" | ternary (omit $settings "cameras" "events") $settings) }}
{{- end }}

{{- define "gridsight.probe" -}}
httpGet:
  path: {{ . }}
  port: http
  # allowed_hosts would refuse the pod's address.
  httpHeaders: [{name: Host, value: localhost}]
timeoutSeconds: 5
{{- end }}

{{- define "gridsight.pod" -}}
{{- $values := .top.Values }}
{{- $name := .top.Release.Name -}}
metadata:
  labels: {{- include "gridsight.labels" . | nindent 4 }}
  annotations:
    checksum/settings: {{ include "gridsight.settings" . | sha256sum | quote }}
spec:
  automountServiceAccountToken: false
  # A Service named gridsight would set GRIDSIGHT_PORT to its URL.
  enableServiceLinks: false
  {{- if and $values.gpus $values.runtimeClassName }}
  runtimeClassName: {{ $values.runtimeClassName | quote }}
  {{- end }}
  imagePullSecrets: {{ toJson $values.imagePullSecrets }}
  nodeSelector: {{ toJson $values.nodeSelector }}
  tolerations: {{ toJson $values.tolerations }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    # Otherwise every start would open the stored cameras' passwords to the group.
    fsGroupChangePolicy: OnRootMismatch
    # 44 is video.
    supplementalGroups: {{ prepend $values.supplementalGroups 44 | toJson }}
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: gridsight
      image: {{ required "set image to one that you built from the Dockerfile" $values.image | quote }}
      {{- if eq .role "api" }}
      args: [serve, --config, /etc/gridsight/gridsight.yaml]
      {{- else }}
      command:
        - sh
        - -c
        - exec gridsight serve --config /etc/gridsight/gridsight.yaml --shard "$((${POD##*-} + 1))/{{ $values.shards }}"
      {{- end }}
      env:
        - name: GRIDSIGHT_API_KEY
          valueFrom:
            secretKeyRef: {name: {{ $values.keySecret | default (print $name "-key") | quote }}, key: api-key}
        {{- if eq .role "cameras" }}
        - name: POD
          valueFrom:
            fieldRef: {fieldPath: metadata.name}
        - {name: GRIDSIGHT_CACHE_DIR, value: /var/lib/gridsight/cache}
        {{- else }}
        # Only one replica would know of an added camera, and only until its pod is replaced.
        - {name: GRIDSIGHT_EDIT_CAMERAS, value: "false"}
        {{- end }}
      ports: [{name: http, containerPort: 8000}]
      startupProbe:
        {{- include "gridsight.probe" "/readyz" | nindent 8 }}
        # Half an hour, for a first engine build.
        periodSeconds: 5
        failureThreshold: 360
      readinessProbe: {{- include "gridsight.probe" "/readyz" | nindent 8 }}
      livenessProbe: {{- include "gridsight.probe" "/healthz" | nindent 8 }}
      {{- $gpus := empty $values.gpus | ternary (dict) (dict "limits" (dict "nvidia.com/gpu" $values.gpus)) }}
      resources: {{ merge $gpus (deepCopy $values.resources) | toJson }}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: settings, mountPath: /etc/gridsight, readOnly: true}
        {{- if $values.modelsVolume }}
        - {name: models, mountPath: /models, readOnly: true}
        {{- end }}
        {{- if eq .role "api" }}
        - {name: cache, mountPath: /var/cache/gridsight}
        {{- end }}
        - {name: state, mountPath: /var/lib/gridsight}
  volumes:
    - name: settings
      secret:
        secretName: {{ $name }}-settings
        items: [{key: {{ .role }}, path: gridsight.yaml}]
    {{- with $values.modelsVolume }}
    - {{ merge (dict "name" "models") . | toJson }}
    {{- end }}
    {{- if eq .role "api" }}
    - {{ merge (dict "name" "cache") ($values.cacheVolume | default (dict "emptyDir" (dict))) | toJson }}
    - {name: state, emptyDir: {}}
    {{- end }}
{{- end }}
