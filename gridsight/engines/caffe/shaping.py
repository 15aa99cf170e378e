"""Layers that only move values."""

from __future__ import annotations

import math
from typing import Any

from gridsight.engines.caffe.graph import Blob, Graph, NeedsFixedBatch
from gridsight.engines.caffe.prototxt import SHAPE
from gridsight.engines.caffe.registry import layer_type
from gridsight.kernels.plugins import require


@layer_type("Split")
def split(graph: Graph, param: None, source: Blob) -> list[Blob]:
    return [source] * graph.tops


@layer_type("Silence")
def silence(graph: Graph, param: None, *bottoms: Blob) -> list[Blob]:
    return []


@layer_type("Concat", concat_param={"axis": 1, "concat_dim": int})
def concat(graph: Graph, param: Any, first: Blob, *others: Blob) -> Blob:
    axis = first.axis(param.concat_dim if param.HasField("concat_dim") else param.axis)
    return graph.node("Concat", first, *others, axis=axis)


@layer_type("Slice", slice_param={"axis": 1, "slice_dim": int, "slice_point": [int]})
def slice_(graph: Graph, param: Any, source: Blob) -> list[Blob]:
    axis = source.axis(param.slice_dim if param.HasField("slice_dim") else param.axis)
    size = source.shape[axis]
    require(param.slice_point or size % graph.tops == 0, f"{size} cannot be cut into {graph.tops} equal parts")
    edges = [0, *(param.slice_point or range(0, size, size // graph.tops)[1:]), size]
    return [graph.node("Slice", source, [start], [end], [axis]) for start, end in zip(edges, edges[1:])]


@layer_type("Crop", crop_param={"axis": 2, "offset": [int]})
def crop(graph: Graph, param: Any, source: Blob, reference: Blob) -> Blob:
    axes = list(range(source.axis(param.axis), len(source.shape)))
    starts = list(param.offset) if len(param.offset) > 1 else list(param.offset or [0]) * len(axes)
    require(len(starts) == len(axes), "give one offset, or one for each axis from `axis` on")
    ends = [start + reference.shape[reference.axis(axis)] for start, axis in zip(starts, axes)]
    require(all(end <= source.shape[axis] for end, axis in zip(ends, axes)), "the crop reaches past its bottom")
    return graph.node("Slice", source, starts, ends, axes)


@layer_type("Tile", tile_param={"axis": 1, "tiles": int})
def tile(graph: Graph, param: Any, source: Blob) -> Blob:
    require(param.tiles > 0, "tiles must be at least 1")
    axis = source.axis(param.axis)
    return graph.node("Tile", source, [param.tiles if index == axis else 1 for index in range(len(source.shape))])


@layer_type("Permute", permute_param={"order": [int]})
def permute(graph: Graph, param: Any, source: Blob) -> Blob:
    rest = [axis for axis in range(len(source.shape)) if axis not in param.order]
    return graph.node("Transpose", source, perm=[*param.order, *rest])


def _reshape(graph: Graph, source: Blob, start: int, end: int, sizes: list[int]) -> Blob:
    """Replace the axes from `start` to before `end`. As in Caffe, 0 keeps a size and -1 takes what is left."""
    old = source.shape
    require(0 <= start <= end <= len(old), f"its axes do not fit a bottom of the shape {old}")
    require(0 not in sizes[len(old) - start :] and sizes.count(-1) <= 1, f"{old} cannot become {sizes}")
    new = [*old[:start], *(size or old[axis] for axis, size in enumerate(sizes, start)), *old[end:]]
    batched = old[0] < 0 and (start > 0 or sizes[:1] == [0])
    if old[0] < 0 and not batched:
        if sizes[:1] != [-1] or end == 0:
            raise NeedsFixedBatch
        return graph.node("Reshape", source, new)
    count, new = math.prod(old[batched:]), new[batched:]
    new = [count // -math.prod(new) if size == -1 else size for size in new]
    require(math.prod(new) == count, f"{old} cannot become {sizes}")
    return graph.node("Reshape", source, [0] * batched + new)


@layer_type("Reshape", reshape_param={"shape": SHAPE, "axis": 0, "num_axes": -1})
def reshape(graph: Graph, param: Any, source: Blob) -> Blob:
    rank = len(source.shape)
    start = param.axis if param.axis >= 0 else rank + param.axis + 1
    return _reshape(graph, source, start, rank if param.num_axes == -1 else start + param.num_axes, [*param.shape.dim])


@layer_type("Flatten", flatten_param={"axis": 1, "end_axis": -1})
def flatten(graph: Graph, param: Any, source: Blob) -> Blob:
    return _reshape(graph, source, source.axis(param.axis), source.axis(param.end_axis) + 1, [-1])
