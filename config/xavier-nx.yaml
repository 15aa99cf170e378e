# Eight fixed cameras on a Jetson Xavier NX: gridsight serve --config xavier-nx.yaml
#
# Put in your cameras' addresses, and draw their zones and lines on the web page. docs/sizing.md has the reckoning:
# at most 48 inferences a second when all eight pictures move, and under 10 when none does.

version: 1

# Off loopback a key is needed: set GRIDSIGHT_API_KEY, or use the one that is shown at the first start.
host: 0.0.0.0
# The CPU and the GPU share the board's memory.
max_queued_mb: 128

models:
  - model: peoplenet
    precision: fp16
    # A camera has one frame waiting, so a batch could not fill beyond this.
    max_batch: 8
    workspace_mb: 512
    classes: {bag: {enabled: false}}
    redact: [face]

cameras:
  # Use each camera's 720p or 1080p stream: the model looks at 960x544.
  - &camera
    id: entrance
    source: rtsp://user:password@192.0.2.11/stream
    max_fps: 6
    motion_gate: true
    # 'in' is downwards here: to the right, seen from the first point.
    lines: [{name: door, points: [[0.2, 0.7], [0.8, 0.7]], classes: [person]}]
  - <<: *camera
    id: exit
    source: rtsp://user:password@192.0.2.12/stream
  - &room
    id: tills
    source: rtsp://user:password@192.0.2.13/stream
    max_fps: 6
    motion_gate: true
    zones: [{name: floor, points: [[0.1, 0.4], [0.9, 0.4], [1, 1], [0, 1]], classes: [person]}]
  - {<<: *room, id: aisle1, source: "rtsp://user:password@192.0.2.14/stream"}
  - {<<: *room, id: aisle2, source: "rtsp://user:password@192.0.2.15/stream"}
  - {<<: *room, id: storeroom, source: "rtsp://user:password@192.0.2.16/stream"}
  - {<<: *room, id: yard, source: "rtsp://user:password@192.0.2.17/stream"}
  - {<<: *room, id: loading-bay, source: "rtsp://user:password@192.0.2.18/stream"}
