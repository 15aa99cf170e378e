# gridsight's settings: gridsight serve --config gridsight.yaml
#
# Every key is shown with its default, behind the mark '#:'. To change one, remove the mark and the space after it.
# Leave the rest marked: a key that is set here beats what a model or its DeepStream config recommends.
# Paths start at this file's folder. An unknown or repeated key is an error.

version: 1

# The address and port to listen on. 0.0.0.0 is every IPv4 address, and '::' every address. Port 0 takes a free one.
#: host: 127.0.0.1
#: port: 8000

# auto: a key is needed, except on loopback with neither api_key nor allowed_hosts. key: always. none: never.
#: auth: auto
# Better given as GRIDSIGHT_API_KEY. Where a key is needed and none is set, one is made, stored and shown.
#: api_key: null
# The names by which a proxy's clients reach the service, as a browser writes them: cam.example, cam.example:8443.
#: allowed_hosts: []

# The largest request body, in MiB, also after decompression.
#: max_body_mb: 64
# The memory that bodies and decoded pictures may hold together, in MiB. Past it, requests get 503.
#: max_queued_mb: 512
# The seconds for which an upload may stall.
#: upload_timeout: 10
# The seconds after which a batch counts as hung. The service then exits, for its supervisor to start it again.
#: hang_timeout: 60
# Log a line for each request.
#: access_log: false

# The DeepStack route's names for labels; null leaves a label out. Frigate ignores all that follows a label
# that its label map lacks. A map given here replaces this one.
#: deepstack_labels: {bag: null, face: null, road_sign: null, roadsign: null}

# The cameras of serve; docs/cameras.md, outputs.md and analytics.md explain their keys. Only id and source are needed:
#   cameras:
#     - id: door
#       source: rtsp://user:password@192.0.2.10/stream
#       max_fps: 10
#       motion_gate: true
#       lines: [{name: threshold, points: [[0.2, 0.8], [0.8, 0.8]]}]
#       outputs:
#         publish: rtsp://localhost:8554/door
#         record: {directory: recordings, segment_seconds: 60, max_mb: 1000}
#: cameras: []
# false: the API cannot add or remove cameras, or change their zones and lines. For replicas that keep no state.
#: edit_cameras: true
# k/N: this process is number k of N that share the cameras.
#: shard: 1/1

# Store the cameras' events, and deliver them; docs/events.md explains the keys. null: off. {}: on, with the defaults.
#   events:
#     max_days: 30
#     max_mb: 500
#     receivers:
#       - {name: home, url: "mqtt://user:password@192.0.2.20"}
#       - {name: gate, url: "https://hooks.example/gate", kinds: [line_crossed], attach_snapshot: true}
#: events: null

# One entry for each model. The first is the default, and the one that commands other than serve use.
models:
    # A name (peoplenet, trafficcamnet, dashcamnet, lpdnet), an ONNX file or a TensorRT engine. null: the built-in one.
  - model: null
    # What requests call it. null: the file's name without its suffix.
    #: name: null
    # A DeepStream nvinfer config or a TAO spec to take the other keys from (--model-config).
    #: config: null
    # The network that goes with a .caffemodel.
    #: prototxt: null
    # A list, or a label file. null: the model's own, or those of the one label file beside it.
    #: labels: null
    # The tensors' names, where they are not TAO's.
    #: tensors: {input: null, coverage: null, boxes: null}

    # --- Running the network ---
    # tensorrt, cpu, or auto: TensorRT wherever there is a GPU.
    #: backend: auto
    # Of the engine that is built: fp16, fp32 or int8.
    #: precision: fp16
    # For int8: a calibration cache or a folder of photos.
    #: calibration: null
    # Any of gpu, gpu1, dla0 and dla1. They share the work.
    #: device: [gpu]
    # The most pictures in a batch, and the engine builder's scratch memory in MiB. null: chosen for the device.
    #: max_batch: null
    #: workspace_mb: null
    # Libraries of TensorRT plugins to load first.
    #: plugins: []

    # --- From a picture to the network's input ---
    # stretch; letterbox (padded right and below); letterbox-center.
    #: resize: stretch
    # lanczos, bilinear or nearest.
    #: filter: lanczos
    # rgb or bgr.
    #: channel_order: rgb
    # input = (pixel - mean) * scale. The default scale is 1/255. Give one mean, or one for each channel.
    #: scale: 0.00392156862745098
    #: mean: [0.0]

    # --- From the network's output to each cell's box ---
    # detectnet_v2, or digits for a first-generation DetectNet.
    #: box_coding: detectnet_v2
    # What the model was trained with (TAO's bbox scale and offset).
    #: box_scale: 35.0
    #: box_offset: 0.5
    # Classes from this id on are not read. null: all are.
    #: class_limit: null

    # --- From cells to detections. These apply to every class; 'classes' overrides them for one. ---
    # false leaves the class out.
    #: enabled: true
    # The lowest confidence to report, 0 to 1.
    #: threshold: 0.1
    # TAO's dbscan, nms or hybrid; DeepStream's deepstream-dbscan, deepstream-nms, deepstream-hybrid or
    # group-rectangles; or none, for a box from every cell.
    #: clustering: dbscan
    # The coverage that a cell needs to take part.
    #: coverage_threshold: 0.005
    # NMS drops a box that overlaps a better one by more than this.
    #: nms_iou: 0.5
    # How far apart neighbours may be. For TAO's DBSCAN, the distance is 1 - IoU.
    #: eps: 0.3
    # TAO: the summed coverage round a core cell. DeepStream: minBoxes. group-rectangles: group-threshold.
    #: min_samples: 1
    # The summed coverage that a cluster needs (TAO's dbscan_confidence_threshold).
    #: min_coverage_sum: 0.9
    # The height that a cluster needs, in pixels of the network's input.
    #: min_cluster_height: 4
    # The most boxes of a class in one picture. null: no limit.
    #: top_k: null
    # Limits on a box's size, in pixels of the picture.
    #: min_width: 0
    #: min_height: 0
    #: max_width: null
    #: max_height: null
    # Boxes that reach into these bands, in pixels from the picture's top and bottom, are left out.
    #: roi_top: 0
    #: roi_bottom: 0
    # By label or class id, such as {person: {threshold: 0.4}, bag: {enabled: false}}.
    #: classes: {}

    # --- Round the model; docs/analytics.md explains these ---
    # Also look at overlapping tiles of a large picture: at most this many a side, sharing this much of their size.
    #: tiles: false
    #: tiles_per_side: 4
    #: tile_overlap: 0.2
    # The classes to blur in every picture and video.
    #: redact: []
    # A second model, with the keys of this list, that looks into this one's boxes: {model: lpdnet, crops: {classes: [car]}}.
    #: cascade: null
    # Of such a second model: {classes, min_width, min_height, max_width, max_height, limit}.
    #: crops: null
