"""Layers that work on windows or regions of a feature map."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from gridsight.engines.caffe.graph import Blob, Graph
from gridsight.engines.caffe.registry import ENGINE, FILLER, layer_type
from gridsight.kernels.plugins import require
from gridsight.kernels.plugins.correlation import Correlation

_BY_AXIS = {f"{name}_{axis}": int for name in ("kernel", "stride", "pad") for axis in "hw"}
_CONVOLUTION = {
    **_BY_AXIS,
    **{name: [int] for name in ("kernel_size", "stride", "pad", "dilation")},
    "num_output": int,
    "bias_term": True,
    "group": 1,
    "axis": 1,
    # These do not change the result.
    "weight_filler": FILLER,
    "bias_filler": FILLER,
    "engine": ENGINE,
    "force_nd_im2col": bool,
    "cudnn_math_override": int,
}
_POOLING = {
    **_BY_AXIS,
    **{name: [int] for name in ("kernel_size", "stride", "pad")},
    "pool": ("MAX", "AVE", "STOCHASTIC"),
    "global_pooling": False,
    "round_mode": ("CEIL", "FLOOR"),
    "ceil_mode": True,
    "engine": ENGINE,
}
_MAX, _AVERAGE = 0, 1
_UPSAMPLE = {
    "scale": 2.0,
    **{
        f"{name}_{axis}": kind for name, kind in (("scale", int), ("upsample", int), ("pad_out", bool)) for axis in "hw"
    },
}


def _per_axis(param: Any, name: str, default: int, source: Blob) -> list[int]:
    """`name`, given once or for each axis, or its _h and _w forms."""
    count, short = len(source.shape) - 2, name.replace("_size", "")
    sizes = list(getattr(param, name)) or [default]
    if f"{short}_h" in _BY_AXIS and (param.HasField(f"{short}_h") or param.HasField(f"{short}_w")):
        require(not getattr(param, name), f"give {name}, or {short}_h and {short}_w, and not both")
        sizes = [getattr(param, f"{short}_h"), getattr(param, f"{short}_w")]
    require(count > 0 and len(sizes) in (1, count), f"its {name} does not fit a bottom of the shape {source.shape}")
    require(min(sizes) >= (name != "pad"), f"its {name} is missing or too small")
    return sizes * (count // len(sizes))


def _convolve(graph: Graph, operator: str, param: Any, bottoms: Sequence[Blob]) -> list[Blob]:
    source = bottoms[0]
    require(param.axis == 1, "only axis 1 can hold the channels")
    kernel = _per_axis(param, "kernel_size", 0, source)
    channels = [param.num_output, source.shape[1]] if operator == "Conv" else [source.shape[1], param.num_output]
    require(param.group > 0 and not any(n % param.group for n in channels), "group must divide the channels")
    shapes = [(channels[0], channels[1] // param.group, *kernel), *[(param.num_output,)] * param.bias_term]
    weights = graph.weights(*shapes)
    window = {
        "kernel_shape": kernel,
        "strides": _per_axis(param, "stride", 1, source),
        "pads": _per_axis(param, "pad", 0, source) * 2,
        "dilations": _per_axis(param, "dilation", 1, source),
    }
    return [graph.node(operator, bottom, *weights, group=param.group, **window) for bottom in bottoms]


@layer_type("Convolution", convolution_param=_CONVOLUTION)
def convolution(graph: Graph, param: Any, first: Blob, *others: Blob) -> list[Blob]:
    return _convolve(graph, "Conv", param, [first, *others])


@layer_type("Deconvolution", convolution_param=_CONVOLUTION)
def deconvolution(graph: Graph, param: Any, first: Blob, *others: Blob) -> list[Blob]:
    return _convolve(graph, "ConvTranspose", param, [first, *others])


@layer_type("Pooling", pooling_param=_POOLING)
def pooling(graph: Graph, param: Any, source: Blob) -> Blob | list[Blob]:
    require(len(source.shape) == 4, "its bottom must have four axes")
    require(param.pool in (_MAX, _AVERAGE), "stochastic pooling is not supported")
    if param.global_pooling and graph.tops == 1:
        return graph.node("GlobalMaxPool" if param.pool == _MAX else "GlobalAveragePool", source)
    sizes = source.shape[2:]
    kernel = list(sizes) if param.global_pooling else _per_axis(param, "kernel_size", 0, source)
    strides, pads = _per_axis(param, "stride", 1, source), _per_axis(param, "pad", 0, source)
    # How far the last window reaches past the end. It is negative where rounding down leaves pixels out.
    reach = []
    for size, length, stride, pad in zip(sizes, kernel, strides, pads):
        steps = (math.ceil if param.ceil_mode and not param.round_mode else math.floor)(
            (size + 2 * pad - length) / stride
        )
        if any(pads) and steps * stride >= size + pad:
            steps -= 1
        reach.append(steps * stride + length - pad - size)
        require(steps >= 0 and max(pad, reach[-1]) < length, "a window would hold no pixel of its bottom")
    window = {"kernel_shape": kernel, "strides": strides, "pads": [*pads, *(max(end, 0) for end in reach)]}
    if param.pool == _AVERAGE:
        return _average(graph, source, window)
    tops = graph.nodes("MaxPool", min(graph.tops, 2), source, **window)
    # Unpooling takes its output's size from the window, which is widened to cover any pixels that were left out.
    covering = [length - min(end, 0) for length, end in zip(kernel, reach)]
    return [tops[0], *(mask._replace(window={**window, "kernel_shape": covering, "size": sizes}) for mask in tops[1:])]


def _average(graph: Graph, source: Blob, window: dict[str, list[int]]) -> Blob:
    """Caffe's divisor counts the stated padding, but not what rounding up adds past it."""
    before, after = window["pads"][:2], window["pads"][2:]
    means = graph.node("AveragePool", source, count_include_pad=int(before == after), **window)
    if before == after or not any(before):
        return means
    # ONNX counts all the padding or none, so the windows at the edges are put right afterwards.
    shares = []
    for axis, pad in enumerate(before):
        size, starts = source.shape[2 + axis], np.arange(means.shape[2 + axis]) * window["strides"][axis] - pad
        ends = np.minimum(starts + window["kernel_shape"][axis], size + pad)
        shares.append((np.minimum(ends, size) - np.maximum(starts, 0)) / (ends - starts))
    return graph.node("Mul", means, np.outer(*shares)[None, None])


@layer_type("Upsample", upsample_param=_UPSAMPLE)
def upsample(graph: Graph, param: Any, source: Blob, mask: Blob | None = None) -> Blob:
    require(len(source.shape) == 4, "its bottom must have four axes")
    scales = [float(param.scale_h or param.scale), float(param.scale_w or param.scale)]
    require(all(scale >= 1 and scale.is_integer() for scale in scales), "its scale must be a whole number")
    height = param.upsample_h or source.shape[2] * int(scales[0]) - param.pad_out_h
    width = param.upsample_w or source.shape[3] * int(scales[1]) - param.pad_out_w
    if mask is None:
        # A hair more, as the size is rounded down from a float32 product.
        sizes = zip((height, width), source.shape[2:])
        factors = [1.0, 1.0, *(new / old if new % old == 0 else (new + 0.001) / old for new, old in sizes)]
        rules = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return graph.node("Resize", source, np.zeros(0), factors, mode="nearest", **rules)

    window = dict(mask.window or {})
    require(bool(window), "its second bottom must be the mask of a Pooling layer")
    require(mask.shape == source.shape, f"its bottom is {source.shape}, but the mask is {mask.shape}")
    pooled_height, pooled_width = window.pop("size")
    # A mask counts pixels row by row, so another width would shear the picture.
    require(
        width == pooled_width and height >= pooled_height,
        f"it makes {height}x{width} from the mask of {pooled_height}x{pooled_width}; set upsample_h and upsample_w",
    )
    result = graph.node("MaxUnpool", source, mask, **window)
    return graph.node("Pad", result, [0] * 6 + [height - pooled_height, 0]) if height > pooled_height else result


@layer_type(
    "LRN",
    lrn_param={
        "local_size": 5,
        "alpha": 1.0,
        "beta": 0.75,
        "k": 1.0,
        "norm_region": ("ACROSS_CHANNELS", "WITHIN_CHANNEL"),
        "engine": ENGINE,
    },
)
def local_response_norm(graph: Graph, param: Any, source: Blob) -> Blob:
    size = param.local_size
    require(size > 0 and size % 2 == 1, "local_size must be odd")
    if not param.norm_region:
        return graph.node("LRN", source, size=size, alpha=param.alpha, beta=param.beta, bias=param.k)
    # Within a channel Caffe ignores k. Scaling before squaring keeps FP16 from overflowing.
    squares = graph.node("Mul", source, graph.node("Mul", source, param.alpha))
    means = _average(graph, squares, {"kernel_shape": [size] * 2, "pads": [size // 2] * 4})
    return graph.node("Mul", source, graph.node("Pow", graph.node("Add", means, 1.0), -param.beta))


@layer_type("ROIPooling", roi_pooling_param={"pooled_h": int, "pooled_w": int, "spatial_scale": 1.0})
def roi_pooling(graph: Graph, param: Any, source: Blob, boxes: Blob) -> Blob:
    require(math.prod(boxes.shape[1:]) == 5, "its boxes must be rows of image index, x1, y1, x2, y2")
    if len(boxes.shape) != 2:
        boxes = graph.node("Flatten", boxes)
    shape = [param.pooled_h, param.pooled_w]
    return graph.node("MaxRoiPool", source, boxes, pooled_shape=shape, spatial_scale=param.spatial_scale)


@layer_type(
    "Correlation",
    correlation_param={
        "pad": 0,
        "kernel_size": 1,
        "max_displacement": int,
        "stride_1": 1,
        "stride_2": 1,
        "engine": ENGINE,
    },
)
def correlation(graph: Graph, param: Any, first: Blob, second: Blob) -> list[Blob]:
    settings = {
        "max_displacement": param.max_displacement,
        "pad_size": param.pad,
        "kernel_size": param.kernel_size,
        "stride1": param.stride_1,
        "stride2": param.stride_2,
    }
    return graph.plugin(Correlation.parse(settings, "correlation_param"), first, second)
