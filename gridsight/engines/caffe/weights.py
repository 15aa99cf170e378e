"""Reads the arrays of a .caffemodel."""

from __future__ import annotations

import math
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from gridsight.core.errors import ModelError
from gridsight.core.messages import Numbered, message_class

# Caffe packs its numbers, which on the wire is a run of bytes. NumPy reads that far faster than a repeated field.
_STORES = {"data": 5, "double_data": 8, "raw_data": 12}
_OLD_AXES = ("num", "channels", "height", "width")
_BLOB = {
    **{name: Numbered(number, int) for number, name in enumerate(_OLD_AXES, 1)},
    **{name: Numbered(number, [bytes]) for name, number in _STORES.items()},
    "shape": Numbered(7, {"dim": Numbered(1, [int])}),
}


@lru_cache(maxsize=None)
def caffemodel_class() -> Any:
    return message_class(
        {
            "layer": Numbered(100, [{"name": Numbered(1, bytes), "blobs": Numbered(7, [_BLOB])}]),
            "layers": Numbered(2, [{"name": Numbered(4, bytes), "blobs": Numbered(6, [_BLOB])}]),
        }
    )


class Caffemodel:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            net = caffemodel_class().FromString(path.read_bytes())
        except DecodeError:
            raise ModelError(f"{path} is cut short, or is not a caffemodel; get it again") from None
        self._blobs: dict[str, list[Any]] = {}
        for layer in (*net.layer, *net.layers):
            if layer.blobs:
                self._blobs.setdefault(layer.name.decode(errors="replace"), []).append(layer.blobs)

    def __call__(self, layer: str, turn: int, shapes: list[tuple[int, ...]]) -> list[NDArray[np.float32]]:
        """The layer's arrays, which must have these shapes but for axes of size 1."""
        namesakes = self._blobs.get(layer, [])
        blobs = namesakes[turn] if turn < len(namesakes) else []
        stored = [tuple(blob.shape.dim if blob.HasField("shape") else _old_shape(blob)) for blob in blobs]
        if [*map(_squeezed, stored)] != [*map(_squeezed, shapes)]:
            raise ModelError(
                f"it needs weights of the shapes {shapes}, but {self._path.name} has {stored or 'none'} for it; do "
                "the two files belong together?"
            )
        return [self._array(blob, shape) for blob, shape in zip(blobs, shapes)]

    def _array(self, blob: Any, shape: tuple[int, ...]) -> NDArray[np.float32]:
        content = b"".join(part for store in _STORES for part in getattr(blob, store))
        width, rest = divmod(len(content), math.prod(shape))
        if rest or width not in (2, 4, 8):
            raise ModelError(f"{self._path.name} has {len(content)} bytes for its weights of the shape {shape}")
        return np.frombuffer(content, f"<f{width}").astype(np.float32, copy=False).reshape(shape)


def _old_shape(blob: Any) -> list[int]:
    return [getattr(blob, axis) for axis in _OLD_AXES if blob.HasField(axis)]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
