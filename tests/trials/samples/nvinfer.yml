property:
  net-scale-factor: 0.5
  onnx-file: m.onnx
  num-detected-classes: 2
  cluster-mode: 2
  enable-dla: true
  output-blob-names: my_cov;my_bbox
class-attrs-all:
  pre-cluster-threshold: 0.2
  nms-iou-threshold: 0.5
class-attrs-1:
  topk: 4
