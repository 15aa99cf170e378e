"""Walks a prototxt's layers and builds the ONNX graph."""

from __future__ import annotations

import inspect
import json
import math
from typing import Sequence

import onnx

from gridsight.core.errors import ModelError, SettingsError
from gridsight.engines.caffe import arithmetic, shaping, spatial  # noqa: F401 (they register their layers)
from gridsight.engines.caffe.digits import CLUSTERING_LAYER, digits_settings
from gridsight.engines.caffe.graph import Blob, Graph, NeedsFixedBatch, Weights
from gridsight.engines.caffe.prototxt import CaffeLayer, Prototxt
from gridsight.engines.caffe.registry import LAYER_TYPES
from gridsight.kernels.plugins import require
from gridsight.settings.model import SETTINGS_METADATA_KEY

_TRAINING_ONLY = {
    *("Accuracy", "Data", "DenseImageData", "DummyData", "HDF5Data", "HDF5Output", "ImageData", "WindowData"),
    *("DetectNetTransformation", "Python/ClusterGroundtruth", "Python/ScoreDetections", "Python/mAP"),
}


def to_onnx(prototxt: Prototxt, weights: Weights) -> onnx.ModelProto:
    """The first axis of each input is dynamic, unless a layer needs its size."""
    layers = [layer for layer in prototxt.layers if not _is_dropped(layer.type)]
    _refuse_unknown_types(prototxt, layers)
    prototxt.refuse_unknown_parameters()
    try:
        return _build(prototxt, layers, weights, dynamic=True)
    except NeedsFixedBatch:
        return _build(prototxt, layers, weights, dynamic=False)


def _is_dropped(kind: str) -> bool:
    return kind not in LAYER_TYPES and (kind in {*_TRAINING_ONLY, "Input", CLUSTERING_LAYER} or kind.endswith("Loss"))


def _refuse_unknown_types(prototxt: Prototxt, layers: Sequence[CaffeLayer]) -> None:
    unknown = [f"\n  '{layer.name}' of type {layer.type}" for layer in layers if layer.type not in LAYER_TYPES]
    if unknown:
        raise ModelError(
            f"{prototxt.path} has {len(unknown)} layer(s) of unknown type. Remove them, or register their types with "
            f"gridsight.engines.caffe.layer_type:{''.join(unknown)}"
        )


def _build(prototxt: Prototxt, layers: Sequence[CaffeLayer], weights: Weights, dynamic: bool) -> onnx.ModelProto:
    stated = prototxt.inputs()
    if not stated:
        raise ModelError(f"{prototxt.path} states no input; give the deploy prototxt, or add an Input layer")
    graph = Graph(weights)
    blobs = {name: Blob(name, (-1, *shape[1:]) if dynamic else shape) for name, shape in stated.items()}
    # Pictures that are stated with one batch size share it. Boxes have a count of their own.
    batch = next(iter(stated.values()))[0]
    inputs = {
        blobs[name]: "batch" if len(shape) == 4 and shape[0] == batch and shape[1:] != (5, 1, 1) else f"{name}_rows"
        for name, shape in stated.items()
    }
    # As in Caffe, the outputs are the blobs that no later layer reads.
    unread: dict[str, None] = {}
    for layer in layers:
        try:
            blobs.update(zip(layer.tops, _convert(graph, layer, blobs)))
        except (ModelError, SettingsError) as error:
            raise ModelError(f"{prototxt.path}: the {layer.type} layer '{layer.name}': {error}") from None
        for name in layer.bottoms:
            unread.pop(name, None)
        unread.update(dict.fromkeys(layer.tops))
    settings = digits_settings(prototxt.layers, blobs)
    outputs = list(dict.fromkeys([*settings.get("tensors", {}).values(), *unread]))
    require(bool(outputs), f"{prototxt.path} has no output")
    blobs.update({name: _mask_within_planes(graph, blobs[name]) for name in outputs})
    model = graph.finish(inputs, blobs, outputs)
    if settings:
        model.metadata_props.add(key=SETTINGS_METADATA_KEY, value=json.dumps(settings))
    return model


def _convert(graph: Graph, layer: CaffeLayer, blobs: dict[str, Blob]) -> Sequence[Blob]:
    convert, block = LAYER_TYPES[layer.type]
    for name in layer.bottoms:
        require(name in blobs, f"no input and no earlier layer gives its bottom '{name}'")
    arguments = [graph, getattr(layer.message, block) if block else None, *(blobs[name] for name in layer.bottoms)]
    try:
        inspect.signature(convert).bind(*arguments)
    except TypeError:
        raise ModelError(f"it cannot take {len(layer.bottoms)} bottom(s)") from None
    require(bool(layer.tops) or layer.type == "Silence", "it has no top")
    graph.layer, graph.tops = layer.name, len(layer.tops)
    result = convert(*arguments)
    tops = [result] if isinstance(result, Blob) else result
    require(len(tops) == len(layer.tops), f"it gives {len(tops)} top(s), not {len(layer.tops)}")
    return tops


def _mask_within_planes(graph: Graph, blob: Blob) -> Blob:
    """Caffe's masks count from the start of each plane, and ONNX's from that of the batch."""
    if blob.window is None:
        return blob
    area = math.prod(blob.window["size"])
    return graph.node("Sub", blob, graph.node("Mul", graph.node("Div", blob, area), area))
