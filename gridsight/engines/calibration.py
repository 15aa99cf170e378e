"""Where an INT8 engine's ranges come from: a calibration cache, or photos."""

from __future__ import annotations

import hashlib
import logging
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from gridsight.core.errors import InputError, SettingsError
from gridsight.core.files import cache_dir, write_atomically
from gridsight.core.job import Job
from gridsight.core.progress import working
from gridsight.engines.cpu import open_session, run_session
from gridsight.engines.int8 import Ranges, format_cache, parse_cache, read_cache
from gridsight.engines.lane import Recipe
from gridsight.kernels.preprocess import preprocess
from gridsight.media.photos import Photo, photos_in

log = logging.getLogger(__name__)

MIN_PHOTOS, MAX_PHOTOS = 10, 500
# An exporter may fuse a few tensors away, so a model's own cache need not name every one.
_MIN_SHARE_NAMED = 0.9
# One bit of the eight goes to the values that a calibrator cut off, but not in the last convolutions.
_HEADROOM, _LAST_CONVOLUTIONS = 2, 2


def int8_ranges(graph: onnx.ModelProto, calibration: Path | None, recipe: Recipe) -> Ranges:
    if calibration is None:
        raise SettingsError(
            "INT8 needs a calibration, or the engine would find nothing: give --calibration the model's calibration "
            "cache or a folder of typical photos, or use --precision fp16"
        )
    if calibration.is_dir():
        return _from_photos(graph, calibration, recipe)
    cache = read_cache(calibration)
    ranges = _for_graph(graph, cache.ranges, calibration)
    return _widened_before_activations(graph, ranges if cache.holds_peaks else _with_headroom(graph, ranges))


def _activations(graph: onnx.ModelProto) -> list[str]:
    """The floating-point tensors that depend on the picture."""
    network = onnx.shape_inference.infer_shapes(graph).graph
    values = (*network.input, *network.value_info, *network.output)
    floats = {value.name for value in values if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    live = dict.fromkeys(sorted({v.name for v in network.input} - {weight.name for weight in network.initializer}))
    for node in network.node:
        if any(name in live for name in node.input):
            live.update(dict.fromkeys(node.output))
    return [name for name in live if name in floats]


def _for_graph(graph: onnx.ModelProto, cached: Ranges, path: Path) -> Ranges:
    # Caches from before TAO 5 lack the ':0'.
    spellings = ((name, spelling) for name in _activations(graph) for spelling in (name.split(":")[0], name))
    ranges = {name: cached[spelling] for name, spelling in spellings if spelling in cached}
    needed = {node.input[0] for node in graph.graph.node if node.op_type == "Conv"}
    named = len(needed & set(ranges))
    if named < _MIN_SHARE_NAMED * len(needed):
        raise SettingsError(
            f"{path} is the calibration cache of another model: it has ranges for {named} of the {len(needed)} tensors "
            "that this one's convolutions read; give --calibration this model's cache, or a folder of typical photos"
        )
    return ranges


def _with_headroom(graph: onnx.ModelProto, ranges: Ranges) -> Ranges:
    """Objects are a ReLU's rare, large values, which the entropy calibrator takes for outliers.

    Later layers average the coarser steps away. The last ones cannot, and would find objects in the rounding.
    """
    widened = dict(ranges)
    convolutions_after: defaultdict[str, int] = defaultdict(int)
    for node in reversed(graph.graph.node):
        after = max(convolutions_after[name] for name in node.output)
        if node.op_type == "Relu" and node.output[0] in ranges and after > _LAST_CONVOLUTIONS:
            widened[node.output[0]] *= _HEADROOM
        for name in node.input:
            convolutions_after[name] = max(convolutions_after[name], after + (node.op_type == "Conv"))
    return widened


def _widened_before_activations(graph: onnx.ModelProto, ranges: Ranges) -> Ranges:
    """The entropy calibrator gives the sums before a ReLU a fraction of the ReLU's own range.

    That is harmless where they are fused away, but one branch of a residual block is always stored, and would be
    cut off. So each gets at least the range of what it feeds, or none (and so FP16) if that has none.
    """
    widened = dict(ranges)
    sums = {node.output[0] for node in graph.graph.node if node.op_type not in ("Relu", "Clip")}
    for node in reversed(graph.graph.node):
        if node.op_type in ("Relu", "Clip", "Add"):
            for name in ranges.keys() & sums.intersection(node.input):
                if node.output[0] in widened and name in widened:
                    widened[name] = max(widened[name], widened[node.output[0]])
                else:
                    widened.pop(name, None)
    return widened


def _from_photos(graph: onnx.ModelProto, folder: Path, recipe: Recipe) -> Ranges:
    photos = photos_in(folder)
    if len(photos) < MIN_PHOTOS:
        raise SettingsError(f"calibration needs at least {MIN_PHOTOS} photos, better 100; {folder} has {len(photos)}")
    photos = photos[:: -(-len(photos) // MAX_PHOTOS)]
    spec = recipe.input
    stamps = [(str(photo), photo.stat().st_size, photo.stat().st_mtime_ns) for photo in photos]
    key = hashlib.sha256(graph.SerializeToString() + repr((stamps, spec)).encode()).hexdigest()
    path = cache_dir() / "calibrations" / f"{key[:20]}.txt"
    with suppress(SettingsError):
        return read_cache(path).ranges
    with working(f"calibrating on {len(photos)} photos"):
        content = format_cache(_measure(graph, photos, recipe))
    try:
        write_atomically(path, content, mode=0o644)
        log.info("the calibration cache is %s", path)
    except OSError as error:
        log.warning("cannot keep the calibration, so the next start calibrates again: %s", error)
    # Rounded as the file has them, so that the next start asks for the same engine.
    return parse_cache(content.decode(), path).ranges


def _measure(graph: onnx.ModelProto, photos: list[Path], recipe: Recipe) -> Ranges:
    """Each tensor's largest magnitude. Objects are the rare, large activations, so clipping would cost recall."""
    names = _activations(graph)
    probed = onnx.ModelProto()
    probed.CopyFrom(graph)
    for name in names:
        probed.graph.node.append(helper.make_node("Abs", [name], [f"{name}/abs"]))
        probed.graph.node.append(helper.make_node("ReduceMax", [f"{name}/abs"], [f"{name}/max"], keepdims=0))
        probed.graph.output.append(helper.make_tensor_value_info(f"{name}/max", onnx.TensorProto.FLOAT, []))
    session, source = open_session(probed), recipe.layout.input
    peaks = []
    for photo in photos:
        try:
            frame = Photo.read(photo).decode_reduced(recipe.input.can_use_copy)
        except InputError as error:
            raise SettingsError(f"cannot calibrate on {photo}: {error}") from None
        jobs = [Job(frame.reduced or frame)] * max(source.shape[0], 1)
        inputs = {source.name: preprocess(jobs, recipe.input).astype(source.dtype, copy=False)}
        peaks.append(run_session(session, [f"{name}/max" for name in names], inputs))
    return dict(zip(names, np.max(peaks, axis=0).tolist()))
