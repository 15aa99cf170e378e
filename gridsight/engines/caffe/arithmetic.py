"""Activations, normalization and other layers that keep to single elements or whole vectors."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gridsight.engines.caffe.graph import Blob, Graph
from gridsight.engines.caffe.registry import ENGINE, FILLER, layer_type
from gridsight.kernels.plugins import require

_LINE = {"scale": 1.0, "shift": 0.0}
_SPAN = {"axis": 1, "num_axes": 1, "filler": FILLER}
_NATURAL = -1  # as a base


def _plain(operator: str) -> Any:
    return lambda graph, param, source: graph.node(operator, source)


for _type, _operator in {"Sigmoid": "Sigmoid", "TanH": "Tanh", "AbsVal": "Abs", "BNLL": "Softplus"}.items():
    layer_type(_type)(_plain(_operator))


def _line(graph: Graph, source: Blob, scale: float, shift: float) -> Blob:
    scaled = source if scale == 1 else graph.node("Mul", source, float(scale))
    return scaled if shift == 0 else graph.node("Add", scaled, float(shift))


def _along(values: NDArray[np.float32], source: Blob, axis: int = 1) -> NDArray[np.float32]:
    """Caffe lines values up with `axis`, and ONNX with the last axis."""
    return values.reshape((1,) * axis + values.shape + (1,) * (len(source.shape) - axis - values.ndim))


def _affine(graph: Graph, source: Blob, scale: NDArray[np.float32], shift: NDArray[np.float32]) -> Blob:
    return graph.node("Add", graph.node("Mul", source, _along(scale, source)), _along(shift, source))


def _channels(source: Blob) -> list[int]:
    return [source.shape[source.axis(1)]]


@layer_type("ReLU", relu_param={"negative_slope": 0.0, "engine": ENGINE})
def relu(graph: Graph, param: Any, source: Blob) -> Blob:
    slope = param.negative_slope
    return graph.node("LeakyRelu", source, alpha=slope) if slope else graph.node("Relu", source)


@layer_type("PReLU", prelu_param={"channel_shared": False, "filler": FILLER})
def prelu(graph: Graph, param: Any, source: Blob) -> Blob:
    (slopes,) = graph.weights([1] if param.channel_shared else _channels(source))
    return graph.node("PRelu", source, _along(slopes, source))


@layer_type("ELU", elu_param={"alpha": 1.0})
def elu(graph: Graph, param: Any, source: Blob) -> Blob:
    return graph.node("Elu", source, alpha=param.alpha)


@layer_type("Clip", clip_param={"min": -math.inf, "max": math.inf})
def clip(graph: Graph, param: Any, source: Blob) -> Blob:
    return graph.node("Clip", source, param.min, param.max)


@layer_type("Power", power_param={**_LINE, "power": 1.0})
def power(graph: Graph, param: Any, source: Blob) -> Blob:
    base = _line(graph, source, param.scale, param.shift)
    return base if param.power == 1 else graph.node("Pow", base, param.power)


def _log_of_base(param: Any) -> float:
    require(param.base == _NATURAL or (param.base > 0 and param.base != 1), "its base must be positive, and not 1")
    return 1 if param.base == _NATURAL else math.log(param.base)


@layer_type("Exp", exp_param={**_LINE, "base": float(_NATURAL)})
def exp(graph: Graph, param: Any, source: Blob) -> Blob:
    factor = _log_of_base(param)
    return graph.node("Exp", _line(graph, source, param.scale * factor, param.shift * factor))


@layer_type("Log", log_param={**_LINE, "base": float(_NATURAL)})
def log(graph: Graph, param: Any, source: Blob) -> Blob:
    return _line(graph, graph.node("Log", _line(graph, source, param.scale, param.shift)), 1 / _log_of_base(param), 0)


@layer_type("Dropout", dropout_param={"dropout_ratio": 0.5, "scale_train": True, "engine": ENGINE})
def dropout(graph: Graph, param: Any, source: Blob) -> Blob:
    """Faster R-CNN's Caffe can put off its scaling until inference."""
    return source if param.scale_train else _line(graph, source, 1 - param.dropout_ratio, 0)


@layer_type("Softmax", softmax_param={"axis": 1, "engine": ENGINE})
def softmax(graph: Graph, param: Any, source: Blob) -> Blob:
    return graph.node("Softmax", source, axis=source.axis(param.axis))


@layer_type(
    "BatchNorm",
    batch_norm_param={
        "eps": 1e-5,
        "use_global_stats": True,
        "moving_average_fraction": float,
        "engine": ENGINE,
        # NVIDIA's Caffe can hold the Scale that follows.
        "scale_bias": False,
        "scale_filler": FILLER,
        "bias_filler": FILLER,
    },
)
def batch_norm(graph: Graph, param: Any, source: Blob) -> Blob:
    require(param.use_global_stats, "use_global_stats is false, which makes a picture's result depend on its batch")
    channels = _channels(source)
    if param.scale_bias or param.HasField("scale_filler") or param.HasField("bias_filler"):
        mean, variance, _, gain, bias = graph.weights(channels, channels, [1], channels, channels)
        factor = gain / np.sqrt(variance + param.eps)
        return _affine(graph, source, factor, bias - mean * factor)
    mean, variance, count = graph.weights(channels, channels, [1])
    share = 1 / count[0] if count[0] else 0
    factor = 1 / np.sqrt(variance * share + param.eps)
    return _affine(graph, source, factor, -mean * share * factor)


@layer_type("BN", bn_param={"bn_mode": ("LEARN", "INFERENCE"), "scale_filler": FILLER, "shift_filler": FILLER})
def segnet_batch_norm(graph: Graph, param: Any, source: Blob) -> Blob:
    require(param.bn_mode, "only SegNet's BN with bn_mode INFERENCE is supported; compute its statistics first")
    return _affine(graph, source, *graph.weights(_channels(source), _channels(source)))


def _combine(graph: Graph, operator: str, param: Any, source: Blob, other: Blob | None, with_bias: bool) -> Blob:
    """Scale and Bias: by weights, or by a second bottom, that span some axes from `axis` on."""
    rank = len(source.shape)
    axis = param.axis + rank * (param.axis < 0)
    count = len(other.shape) if other else rank - axis if param.num_axes < 0 else param.num_axes
    require(0 <= axis <= axis + count <= rank, f"its axes do not fit a bottom of the shape {source.shape}")
    span = source.shape[axis : axis + count]
    if not other or with_bias:
        span = tuple(source.shape[source.axis(index)] for index in range(axis, axis + count))
    stored = graph.weights(*[span] * ((other is None) + with_bias))
    weights = [_along(values, source, axis) for values in stored]
    if other:
        if other.shape != span:
            other.axis(0), source.axis(axis)  # they may agree at the stated batch size
        require(other.shape == span, f"its second bottom must have the shape {span}, not {other.shape}")
        if trailing := list(range(count, rank - axis)):
            other = graph.node("Unsqueeze", other, trailing)
    result = graph.node(operator, source, other or weights[0])
    return graph.node("Add", result, weights[-1]) if with_bias else result


@layer_type("Scale", scale_param={**_SPAN, "bias_term": False, "bias_filler": FILLER})
def scale(graph: Graph, param: Any, source: Blob, factor: Blob | None = None) -> Blob:
    return _combine(graph, "Mul", param, source, factor, param.bias_term)


@layer_type("Bias", bias_param=_SPAN)
def bias(graph: Graph, param: Any, source: Blob, term: Blob | None = None) -> Blob:
    return _combine(graph, "Add", param, source, term, with_bias=False)


@layer_type("Eltwise", eltwise_param={"operation": ("PROD", "SUM", "MAX"), "coeff": [float], "stable_prod_grad": bool})
def eltwise(graph: Graph, param: Any, first: Blob, *others: Blob) -> Blob:
    bottoms = [first, *others]
    shapes = [bottom.shape for bottom in bottoms]
    require(len({shape[1:] for shape in shapes}) == 1, f"its bottoms must have one shape, not {shapes}")
    operator = ("Mul", "Add", "Max")[param.operation] if param.HasField("operation") else "Add"
    if param.coeff and operator == "Add":
        require(len(param.coeff) == len(bottoms), "it needs one coeff for each bottom")
        bottoms = [_line(graph, bottom, coefficient, 0) for bottom, coefficient in zip(bottoms, param.coeff)]
    return reduce(partial(graph.node, operator), bottoms)


@layer_type(
    "InnerProduct",
    inner_product_param={
        "num_output": int,
        "bias_term": True,
        "axis": 1,
        "transpose": False,
        "weight_filler": FILLER,
        "bias_filler": FILLER,
    },
)
def inner_product(graph: Graph, param: Any, source: Blob) -> Blob:
    axis = source.axis(param.axis)
    length = math.prod(source.shape[axis:])
    shape = (length, param.num_output) if param.transpose else (param.num_output, length)
    matrix, *biases = graph.weights(shape, *[[param.num_output]] * param.bias_term)
    rows = source if axis == len(source.shape) - 1 else graph.node("Reshape", source, [0] * axis + [length])
    if axis == 1:
        return graph.node("Gemm", rows, matrix, *biases, transB=int(not param.transpose))
    product = graph.node("MatMul", rows, matrix if param.transpose else matrix.T)
    return graph.node("Add", product, *biases) if biases else product


@layer_type("ArgMax", argmax_param={"out_max_val": False, "top_k": 1, "axis": int})
def argmax(graph: Graph, param: Any, source: Blob) -> Blob:
    along_axis = param.HasField("axis")
    axis = source.axis(param.axis) if along_axis else 2
    rows = source if along_axis else graph.node("Reshape", source, [0, 1, math.prod(source.shape[1:])])
    if param.top_k == 1 and not param.out_max_val:
        values, indices = None, graph.node("ArgMax", rows, axis=axis)
    else:
        values, indices = graph.nodes("TopK", 2, rows, [param.top_k], axis=axis)
    if values and param.out_max_val and along_axis:
        return values
    result = graph.node("Cast", indices, to=source.element)
    if values and param.out_max_val:
        result = graph.node("Concat", result, values, axis=1)
    spare = list(range(len(result.shape), len(source.shape)))
    return graph.node("Unsqueeze", result, spare) if spare else result
