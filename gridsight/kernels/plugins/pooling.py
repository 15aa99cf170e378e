"""Max pooling with its argmax mask, and the unpooling that takes the mask.

As in ONNX, a mask holds positions in the whole flattened input.
"""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Tuple

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from gridsight.kernels.plugins.layer import Array, Kind, Layer, Shape, require, require_maps


class _Windowed(Layer):
    source = Path(__file__).with_suffix(".cuh")

    kernel_shape: Tuple[PositiveInt, PositiveInt]
    strides: Tuple[PositiveInt, PositiveInt] = (1, 1)
    pads: Tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt] = (0, 0, 0, 0)


class MaxPoolWithMask(_Windowed):
    outputs = (Kind.REAL, Kind.INDICES)

    dilations: Tuple[PositiveInt, PositiveInt] = (1, 1)
    ceil_mode: bool = False

    def shapes(self, *inputs: Shape) -> list[Shape]:
        require_maps(*inputs)
        (source,) = inputs
        shape = (*source[:2], *(self._taps(axis, source[2 + axis]).shape[1] for axis in (0, 1)))
        return [shape, shape]

    def twin(self, source: Array) -> list[Array]:
        batch, channels, height, width = source.shape
        rows, columns = self._taps(0, height), self._taps(1, width)
        planes = source.reshape(batch, channels, -1)
        where = rows[0][:, None] * width + columns[0]
        best = planes[:, :, where]
        for row, column in itertools.product(rows, columns):
            at = row[:, None] * width + column
            values = planes[:, :, at]
            wins = ~(values <= best) & ~np.isnan(best)
            best, where = np.where(wins, values, best), np.where(wins, at, where)
        return [best, where + np.arange(batch * channels).reshape(batch, channels, 1, 1) * height * width]

    def _taps(self, axis: int, size: int) -> Array:
        """Kernel x windows positions along an axis. A tap in the padding repeats the nearest one inside."""
        stride, before = self.strides[axis], self.pads[axis]
        offsets = np.arange(self.kernel_shape[axis]) * self.dilations[axis]
        room = size + before + self.pads[axis + 2] - int(offsets[-1]) - 1
        count = (room + (stride - 1) * self.ceil_mode) // stride + 1
        if self.ceil_mode and (count - 1) * stride >= size + before:
            count -= 1
        taps = offsets[:, None] + np.arange(count) * stride - before
        inside = (taps >= 0) & (taps < size)
        require(count > 0 and bool(inside.any(0).all()), "every window must hold a pixel of the input")
        nearest: Array = np.clip(taps, np.where(inside, taps, size).min(0), np.where(inside, taps, 0).max(0))
        return nearest


class MaxUnpool(_Windowed):
    inputs = (Kind.REAL, Kind.INDICES)

    # The output's height and width; 0 takes it from the window.
    size: Tuple[NonNegativeInt, NonNegativeInt] = (0, 0)

    def shapes(self, *inputs: Shape) -> list[Shape]:
        require_maps(*inputs)
        source, mask = inputs
        require(source[1:] == mask[1:], "the values and the mask must have the same shape")
        covered = (
            (source[2 + axis] - 1) * self.strides[axis] + self.kernel_shape[axis] - sum(self.pads[axis::2])
            for axis in (0, 1)
        )
        return [(*source[:2], *(given or size for given, size in zip(self.size, covered)))]

    def twin(self, source: Array, mask: Array) -> list[Array]:
        result = np.zeros(self.shapes(source.shape, mask.shape)[0], np.float32)
        inside = (mask >= 0) & (mask < result.size)
        result.flat[mask[inside]] = source[inside]  # of equal positions, the last wins
        return [result]
