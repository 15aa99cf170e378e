"""What a custom layer is: a kernel, a shape rule and a twin."""

from __future__ import annotations

import struct
from abc import abstractmethod
from enum import IntEnum
from pathlib import Path
from typing import Any, Callable, ClassVar, List, Tuple, get_args

import numpy as np
from numpy.typing import NDArray

from gridsight.core.errors import ModelError
from gridsight.settings.base import Strict

Shape = Tuple[int, ...]
"""Only the first axis can be dynamic. It is then negative, and a shape rule passes it on unchanged."""
Array = NDArray[Any]

PREFIX = "Gridsight"
"""Before a layer's name in TensorRT, whose own layers and plugins would otherwise win."""


class Kind(IntEnum):
    """A tensor's type. A layer's first input is always REAL."""

    REAL = 0
    """FP32 or FP16, as the engine chooses."""
    COORDINATES = 1
    """Always FP32."""
    INDICES = 2
    """INT32 in a kernel, INT64 in ONNX."""


class Layer(Strict):
    """The class's name is the ONNX operator. Its fields are the node's attributes, and the kernel's settings."""

    source: ClassVar[Path]
    inputs: ClassVar[Tuple[Kind, ...]] = (Kind.REAL,)
    outputs: ClassVar[Tuple[Kind, ...]] = (Kind.REAL,)

    @abstractmethod
    def shapes(self, *inputs: Shape) -> list[Shape]:
        """The outputs' shapes. Refuse, with `require`, any input that the kernel cannot take."""

    twin: ClassVar[Callable[..., List[Array]]]
    """A method that does the kernel's work in NumPy, on float32 and int64 arrays."""

    def words(self) -> list[int]:
        """The fields as the kernel reads them: tuples flattened, a Literal as its position, floats by their bits."""
        words: list[int] = []
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, str):
                    words.append(get_args(field.annotation).index(item))
                else:
                    words.extend(struct.unpack("i", struct.pack("f" if isinstance(item, float) else "i", item)))
        return words


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ModelError(problem)


def require_maps(*shapes: Shape) -> None:
    """Four axes each, and the same batch."""
    require(all(len(shape) == 4 for shape in shapes), "its inputs must have four axes")
    require(len({shape[0] for shape in shapes if shape[0] >= 0}) <= 1, "its inputs must have the same batch size")


def clamp(values: Array, low: float, high: float) -> Array:
    """As in layer.cuh, NaN gives `low`."""
    clamped: Array = np.fmin(np.fmax(values, np.float32(low)), np.float32(high))
    return clamped


def bilinear(planes: Array, y: Array, x: Array) -> Array:
    """`planes`, C x H x W, at the points (y, x). Pixels outside count as zero."""
    height, width = planes.shape[1:]
    y, x = clamp(y, -2, height + 1), clamp(x, -2, width + 1)
    top, left = np.floor(y), np.floor(x)

    def along(row: Array) -> Array:
        near = pixels(planes, row, left)
        blended: Array = near + (pixels(planes, row, left + 1) - near) * (x - left)
        return blended

    upper = along(top)
    result: Array = upper + (along(top + 1) - upper) * (y - top)
    return result


def pixels(planes: Array, y: Array, x: Array) -> Array:
    """`planes` at whole-numbered points, and zero outside."""
    rows, columns = np.clip(y, 0, planes.shape[1] - 1), np.clip(x, 0, planes.shape[2] - 1)
    return np.where((rows == y) & (columns == x), planes[:, rows.astype(int), columns.astype(int)], np.float32(0))
