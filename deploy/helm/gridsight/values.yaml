# Required: an image built from the Dockerfile, such as registry.example/gridsight:jetpack5.
image: ""
imagePullSecrets: []

# Pods that answer photos, behind one Service. They take no cameras.
replicas: 1
# Pods that split the cameras.
shards: 0

# The content of the settings file, cameras included. It is kept in a Secret, as cameras' URLs hold passwords.
settings: {}

# The name of a Secret of your own, with the key as api-key. Without one, the chart makes a random key.
keySecret: ""

service:
  type: ClusterIP
  port: 8000

# For each pod. With 0, as for the cpu image, a pod asks for neither a GPU nor the runtime class.
gpus: 1
runtimeClassName: nvidia
resources:
  requests: {cpu: 500m, memory: 1Gi}
nodeSelector: {}
tolerations: []
supplementalGroups: []

# Each shard's own volume, for its engines, recordings and the cameras added to it through the API.
storage:
  size: 10Gi
  className: ""

# Volume sources, such as {persistentVolumeClaim: {claimName: models}}. The first is mounted read-only at /models.
modelsVolume: {}
# The replicas' engines. Without it, each new pod builds its own.
cacheVolume: {}
