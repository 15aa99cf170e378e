"""Fixed-size pieces of a feature map, one for each box. A box is a row of image index, x1, y1, x2, y2."""

from __future__ import annotations

from pathlib import Path
from typing import Tuple

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from gridsight.kernels.plugins.layer import Array, Kind, Layer, Shape, bilinear, clamp, require, require_maps

_FAR = 1 << 22


class _Pieces(Layer):
    source = Path(__file__).with_suffix(".cuh")
    inputs = (Kind.REAL, Kind.COORDINATES)

    pooled_shape: Tuple[PositiveInt, PositiveInt]
    spatial_scale: PositiveFloat = 1.0

    def shapes(self, *inputs: Shape) -> list[Shape]:
        source, boxes = inputs
        require_maps(source)
        require(boxes[1:] == (5,), "the boxes must be rows of image index, x1, y1, x2, y2")
        return [(boxes[0], source[1], *self.pooled_shape)]


class MaxRoiPool(_Pieces):
    """Fast R-CNN's ROI pooling. An empty bin, and a box of an image that is not there, give zero."""

    def twin(self, source: Array, boxes: Array) -> list[Array]:
        result = np.zeros(self.shapes(source.shape, boxes.shape)[0], np.float32)
        for piece, box in zip(result, boxes):
            if 0 <= box[0] < len(source):
                scaled = clamp(box[1:] * np.float32(self.spatial_scale), -_FAR, _FAR).astype(np.float64)
                x1, y1, x2, y2 = np.trunc(scaled + np.copysign(0.5, scaled))  # halves round away from zero
                columns = _bins(x1, x2, piece.shape[2], source.shape[3])
                for y, rows in _bins(y1, y2, piece.shape[1], source.shape[2]):
                    for x, span in columns:
                        piece[:, y, x] = np.fmax.reduce(source[int(box[0]), :, rows, span], (1, 2), initial=-np.inf)
        return [result]


def _bins(first: float, last: float, count: int, size: int) -> list[tuple[int, slice]]:
    """Those that hold a pixel."""
    edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / np.float32(count))
    starts, ends = (np.clip(edge + first, 0, size).astype(int) for edge in (np.floor(edges[:-1]), np.ceil(edges[1:])))
    return [(index, slice(start, end)) for index, (start, end) in enumerate(zip(starts, ends)) if start < end]


class CropAndResize(_Pieces):
    """Bilinear samples from corner to corner of each box, as in TensorFlow's crop_and_resize."""

    # Boxes run from 0 to 1, the first pixel to the last, and spatial_scale is not used.
    normalized: bool = False
    extrapolation_value: float = 0.0

    def twin(self, source: Array, boxes: Array) -> list[Array]:
        result = np.full(self.shapes(source.shape, boxes.shape)[0], self.extrapolation_value, np.float32)
        bottom, right = source.shape[2] - 1, source.shape[3] - 1
        scale = np.array([right, bottom] * 2 if self.normalized else self.spatial_scale, np.float32)
        for piece, box in zip(result, boxes):
            if 0 <= box[0] < len(source):
                x1, y1, x2, y2 = box[1:] * scale
                y, x = _samples(y1, y2, piece.shape[1])[:, None], _samples(x1, x2, piece.shape[2])
                inside = (y >= 0) & (y <= bottom) & (x >= 0) & (x <= right)
                np.copyto(piece, bilinear(source[int(box[0])], y, x), where=inside)
        return [result]


def _samples(low: np.float32, high: np.float32, count: int) -> Array:
    if count == 1:
        return np.array([(low + high) / 2], np.float32)
    return np.append(low + np.arange(count - 1, dtype=np.float32) * ((high - low) / np.float32(count - 1)), high)
