"""Tiny real ONNX models whose outputs a test chooses, software elements for a Jetson's pipelines, and delays."""

import time

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

TAO_NAMES = ("input_1:0", "output_cov/Sigmoid:0", "output_bbox/BiasAdd:0")
JETSON_ELEMENTS = {
    "DECODERS": {"h264": "avdec_h264 max-threads=1", "hevc": "avdec_h265 max-threads=1"},
    "CONVERTER": "videoconvert",
    "SENSOR": "videotestsrc is-live=true pattern=red name=sensor{sensor} ! video/x-raw",
}
JETSON_ENCODER = "videoconvert ! x264enc name=encoder tune=zerolatency speed-preset=ultrafast key-int-max=600"


def slow_down(monkeypatch, owner, name, seconds):
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: time.sleep(seconds()) or function(*arguments))


def grids(votes, classes=1, size=(640, 480), stride=16):
    """Coverage and box tensors. A vote is (class, row, column, coverage, (x1, y1, x2, y2))."""
    shape = (size[1] // stride, size[0] // stride)
    coverage = np.zeros((classes, *shape), np.float32)
    boxes = np.zeros((4 * classes, *shape), np.float32)
    for class_id, row, column, score, (x1, y1, x2, y2) in votes:
        x, y = column * stride + 0.5, row * stride + 0.5
        coverage[class_id, row, column] = score
        boxes[4 * class_id : 4 * class_id + 4, row, column] = np.array([x - x1, y - y1, x2 - x, y2 - y]) / 35
    return coverage, boxes


def write_model(path, coverage, boxes, *, size=(640, 480), names=TAO_NAMES, batch="N", gain=0.0, swap=False):
    """The outputs are `coverage + gain * red` and `boxes`; red is the mean of a cell's first input channel."""
    source, coverage_name, boxes_name = names
    stride = size[0] // coverage.shape[2]
    constants = {"coverage_base": coverage[None], "boxes_base": boxes[None]}
    nodes = [helper.make_node("AveragePool", [source], ["cells"], kernel_shape=[stride] * 2, strides=[stride] * 2)]
    for role, name, weight in [("coverage", coverage_name, gain), ("boxes", boxes_name, 0)]:
        constants[f"{role}_weights"] = np.zeros((constants[f"{role}_base"].shape[1], 3, 1, 1))
        constants[f"{role}_weights"][:, 0] = weight
        nodes.append(helper.make_node("Conv", ["cells", f"{role}_weights"], [f"{role}_seen"]))
        nodes.append(helper.make_node("Add", [f"{role}_seen", f"{role}_base"], [name]))

    def tensor(name, shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, *shape])

    outputs = [tensor(coverage_name, coverage.shape), tensor(boxes_name, boxes.shape)]
    graph = helper.make_graph(
        nodes,
        "stub",
        [tensor(source, (3, size[1], size[0]))],
        outputs[::-1] if swap else outputs,
        [numpy_helper.from_array(value.astype(np.float32), name) for name, value in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=7), str(path))
    return path


def write_one_box_model(path, box=(100, 100, 200, 400), classes=1, **options):
    """Finds `box`, of class 0 with confidence 0.9, in any 640x480 picture."""
    votes = [(0, 10, column, 0.9, box) for column in range(6, 12)]
    return write_model(path, *grids(votes, classes), **options)


def write_red_model(path, **options):
    """Finds a 64x64 box round each 64x64 tile of a 640x480 picture that is red; redder is more confident."""
    votes = [
        (0, row, column, 0, np.array([column // 4, row // 4] * 2) * 64 + (0, 0, 64, 64))
        for row in range(30)
        for column in range(40)
    ]
    return write_model(path, *grids(votes), gain=1.0, **options)
