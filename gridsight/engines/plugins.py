"""Loads into TensorRT the plugin libraries that a network needs: those of its custom layers, and the user's."""

from __future__ import annotations

import ctypes
import hashlib
import threading
from pathlib import Path
from typing import Iterable, Sequence

import onnx

from gridsight.core.errors import DeviceError, ModelError
from gridsight.engines.routing import needs_plugin, route
from gridsight.engines.trt import api
from gridsight.gpu.device import Gpu
from gridsight.kernels.plugins import BUILT_IN_SOURCES, LAYERS, Layer
from gridsight.kernels.plugins.layer import PREFIX
from gridsight.kernels.plugins.library import library

_lock = threading.Lock()
# TensorRT takes each layer once in a process, so its sources have one library.
_registered: dict[tuple[Path, ...], tuple[str, Path]] = {}


def prepare_graph(graph: onnx.ModelProto, libraries: Sequence[Path], gpu: Gpu) -> onnx.ModelProto:
    """The graph to build from. It names the libraries' contents, which thus enter the engine cache's key."""
    if not libraries and not any(map(needs_plugin, graph.graph.node)):
        return graph
    graph, layers = route(graph)
    versions = [hashlib.sha256(_load(path).read_bytes()).hexdigest() for path in libraries]
    versions += [path.name for path in _load_layers(map(type, layers), gpu)]
    graph.metadata_props.add(key="gridsight.plugins", value=" ".join(versions))
    return graph


def prepare_plan(plan: bytes, libraries: Sequence[Path], gpu: Gpu) -> None:
    """Call it before loading an engine that comes without its graph."""
    for path in libraries:
        _load(path)
    if PREFIX.encode() in plan:
        _load_layers((layer for name, layer in LAYERS.items() if (PREFIX + name).encode() in plan), gpu)


def _nvinfer() -> ctypes.CDLL:
    """The copy that Python's TensorRT has loaded, with its symbols opened to plugins that do not link to it."""
    api.logger()
    return ctypes.CDLL(f"libnvinfer.so.{api.tensorrt().__version__.split('.')[0]}", ctypes.RTLD_GLOBAL)


def _load(path: Path) -> Path:
    _nvinfer()
    try:
        ctypes.CDLL(str(path.resolve()), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise ModelError(f"cannot load the plugin library {path}: {error}") from None
    return path


def _load_layers(layers: Iterable[type[Layer]], gpu: Gpu) -> list[Path]:
    groups = {BUILT_IN_SOURCES if layer.source in BUILT_IN_SOURCES else (layer.source,) for layer in layers}
    with _lock:
        for sources in groups - _registered.keys():
            _registered[sources] = gpu.arch, _register(sources, gpu.arch)
    if any(_registered[sources][0] != gpu.arch for sources in groups):
        raise DeviceError("custom layers serve one kind of GPU in a process; start a process for each kind")
    return [_registered[sources][1] for sources in sorted(groups)]


def _register(sources: Sequence[Path], arch: str) -> Path:
    version = ".".join(api.tensorrt().__version__.split(".")[:2])
    path = library(sources, arch, version)
    registry = _nvinfer().getPluginRegistry
    registry.restype = ctypes.c_void_p
    try:
        register = ctypes.CDLL(str(path)).gridsight_register
    except OSError as error:
        raise DeviceError(f"the custom layers do not load ({error}); delete that file to compile them again") from None
    register.restype = ctypes.c_char_p
    if refused := register(ctypes.c_void_p(registry())):
        raise DeviceError(
            f"TensorRT {version} refuses the plugin {refused.decode()} ({api.take_error()}); custom layers need "
            "IPluginV2DynamicExt, as in TensorRT 8.5 to 10"
        )
    return path
