version: 1
port: 8001
api_key: hunter2
allowed_hosts: [cam.example]
models:
  - model: models/a.onnx
    name: cars
    labels: [vélo, person]
    threshold: 0.25
    device: gpu, dla0
    plugins: [layer.so]
    classes:
      person: {enabled: false}
      0: {eps: 0.5}
    cascade: b.onnx
  - model: peoplenet
    labels: labels.txt
cameras:
  - &door
    id: door
    source: rtsp://admin:hunter2@camera.example/live
    zones:
      - {name: Küche, points: [[0, 0], [1, 0], [0.5, 1]]}
    outputs:
      publish: rtsp://admin:hunter2@server.example/door
      record: {directory: videos}
  - <<: *door
    id: 2
    source: clip.mp4
    loop: true
events:
  max_days: 7
  receivers:
    - {name: home, url: "mqtt://gate:hunter2@broker.example:1884", topic: a/b, mqtt_version: 3.1.1}
    - name: hook
      url: https://hooks.example/hunter2
      headers:
        Authorization: Bearer hunter2
