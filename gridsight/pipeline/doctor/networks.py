"""Networks small enough for TensorRT to build in seconds."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from gridsight.engines.routing import DOMAIN


def _model(
    nodes: Sequence[onnx.NodeProto],
    inputs: Mapping[str, Sequence[int]],
    outputs: Mapping[str, Sequence[int]],
    weights: Mapping[str, NDArray[Any]],
) -> bytes:
    def values(shapes: Mapping[str, Sequence[int]]) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()]

    constants = [numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "self-test", values(inputs), values(outputs), constants)
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid(DOMAIN, 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=7).SerializeToString())


def detectnet() -> bytes:
    """Seeded weights, and only layers that a DLA takes."""
    rng = np.random.default_rng(0)
    weights = {"stem": (16, 3, 4, 4), "cov": (1, 16, 1, 1), "bbox": (4, 16, 1, 1)}
    nodes = [
        helper.make_node("Conv", ["input_1", "stem"], ["sums"], strides=[4, 4]),
        helper.make_node("Relu", ["sums"], ["features"]),
        helper.make_node("Conv", ["features", "cov"], ["logits"]),
        helper.make_node("Sigmoid", ["logits"], ["output_cov/Sigmoid"]),
        helper.make_node("Conv", ["features", "bbox"], ["output_bbox/BiasAdd"]),
    ]
    outputs = {"output_cov/Sigmoid": (1, 1, 16, 16), "output_bbox/BiasAdd": (1, 4, 16, 16)}
    return _model(nodes, {"input_1": (1, 3, 64, 64)}, outputs, {k: rng.normal(0, 0.2, v) for k, v in weights.items()})


def custom_layers() -> tuple[bytes, dict[str, NDArray[Any]]]:
    """A network with each custom layer, and inputs for it."""
    rng, shape = np.random.default_rng(0), (1, 4, 10, 12)
    inputs = {
        "x": rng.normal(size=shape),
        "grid": rng.uniform(-1.2, 1.2, (1, 10, 12, 2)),
        "boxes": np.array([[0, 1, 2, 9, 7], [0, -3, 4, 20, 8]]),
    }
    window: dict[str, Any] = {"kernel_shape": [2, 2], "strides": [2, 2], "domain": DOMAIN}
    nodes = [
        helper.make_node("MaxPoolWithMask", ["x"], ["pooled", "mask"], **window),
        helper.make_node("MaxUnpool", ["pooled", "mask"], ["unpooled"], **window),
        helper.make_node("GridSample", ["x", "grid"], ["warped"], domain=DOMAIN),
        helper.make_node("Correlation", ["x", "warped"], ["costs"], domain=DOMAIN, max_displacement=1, pad_size=1),
        helper.make_node("MaxRoiPool", ["x", "boxes"], ["peaks"], domain=DOMAIN, pooled_shape=[3, 3]),
        helper.make_node("CropAndResize", ["x", "boxes"], ["crops"], domain=DOMAIN, pooled_shape=[3, 3]),
    ]
    outputs = {"unpooled": shape, "costs": (1, 9, 10, 12), "peaks": (2, 4, 3, 3), "crops": (2, 4, 3, 3)}
    return _model(nodes, {name: array.shape for name, array in inputs.items()}, outputs, {}), inputs
