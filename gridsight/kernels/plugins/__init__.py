"""Layers that TensorRT lacks. Each is a kernel, a shape rule and a NumPy twin."""

from __future__ import annotations

from typing import TypeVar

from gridsight.kernels.plugins.correlation import Correlation
from gridsight.kernels.plugins.grid_sample import GridSample
from gridsight.kernels.plugins.layer import Kind, Layer, require
from gridsight.kernels.plugins.pooling import MaxPoolWithMask, MaxUnpool
from gridsight.kernels.plugins.rois import CropAndResize, MaxRoiPool

__all__ = ["BUILT_IN_SOURCES", "LAYERS", "Kind", "Layer", "register", "require"]

LAYERS: dict[str, type[Layer]] = {
    layer.__name__: layer for layer in (Correlation, CropAndResize, GridSample, MaxPoolWithMask, MaxRoiPool, MaxUnpool)
}
BUILT_IN_SOURCES = tuple(sorted({layer.source for layer in LAYERS.values()}))

_Layer = TypeVar("_Layer", bound="type[Layer]")


def register(layer: _Layer) -> _Layer:
    """Serve the ONNX nodes of the domain `gridsight` that are named like this class."""
    if LAYERS.setdefault(layer.__name__, layer) is not layer:
        raise ValueError(f"there is a layer named {layer.__name__} already")
    return layer
