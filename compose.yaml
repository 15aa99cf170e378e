# gridsight, with MediaMTX beside it to serve annotated video. docs/docker.md explains the variables.
name: gridsight

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

services:
  gridsight:
    <<: *service
    image: gridsight:${TARGET:-jetpack5}
    pull_policy: build
    build:
      context: .
      target: ${TARGET:-jetpack5}
    runtime: ${RUNTIME:-nvidia}
    group_add: ["${RENDER_GID:-video}"]
    init: true
    command: [serve, --config, /etc/gridsight/gridsight.yaml]
    environment:
      # If it is empty, gridsight makes a key, logs it once and keeps it on the state volume.
      GRIDSIGHT_API_KEY: ${GRIDSIGHT_API_KEY:-}
    ports: ["8000:8000"]
    volumes:
      - ${SETTINGS_DIR:-./config}:/etc/gridsight:ro
      - cache:/var/cache/gridsight
      - state:/var/lib/gridsight

  mediamtx:
    <<: *service
    image: bluenviron/mediamtx:1.17.1
    user: "10002:10002"
    read_only: true
    environment:
      MTX_AUTHINTERNALUSERS_0_USER: gridsight
      MTX_AUTHINTERNALUSERS_0_PASS: ${RTSP_PASSWORD:?choose one, as in echo RTSP_PASSWORD=$$(openssl rand -hex 16) >>.env}
      MTX_AUTHINTERNALUSERS_0_PERMISSIONS_0_ACTION: publish
      MTX_AUTHINTERNALUSERS_0_PERMISSIONS_1_ACTION: read
    ports: ["8554:8554", "8888:8888"]
    volumes:
      - ./deploy/mediamtx.yml:/mediamtx.yml:ro

volumes:
  cache:
  state:
