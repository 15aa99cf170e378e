"""Pillow's Lanczos resize as products of small matrices, which use the processor's vector units as Pillow does not."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from gridsight.core.frame import Pixels

_LOBES = 3
# Outputs in one matrix. More would multiply mostly zeros.
_BAND = 8
# Multiplications in one product. From twice this, OpenBLAS starts threads that spin on the network's cores.
_PRODUCT = 1 << 17
# OpenCV rounds a half to even, and Pillow up.
_ROUND_UP = 1e-4


def lanczos(picture: Pixels, width: int, height: int) -> Pixels:
    """For three channels. Rows first, and rounded to 8 bits between the passes, as in Pillow."""
    return _resize_and_transpose(_resize_and_transpose(picture, width), height)


def _resize_and_transpose(picture: Pixels, width: int) -> Pixels:
    if picture.shape[1] == width:
        return np.asarray(cv2.transpose(picture))
    columns, weights = _bands(picture.shape[1], width)
    rows = max(_PRODUCT // (3 * weights[0].size), 1)
    result = np.empty((width, len(picture), 3), np.uint8)
    for top in range(0, len(picture), rows):
        strip = cv2.transpose(picture[top : top + rows]).reshape(picture.shape[1], -1)
        sums = (weights @ strip.take(columns, axis=0).astype(np.float32)).reshape(len(weights) * _BAND, -1, 3)[:width]
        result[:, top : top + rows] = cv2.addWeighted(sums, 1, sums, 0, _ROUND_UP, dtype=cv2.CV_8U)
    return result


@lru_cache(maxsize=16)
def _bands(source_size: int, size: int) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """For each band of outputs: the columns that it reads, and each output's weights for them."""
    scale = source_size / size
    widening = max(scale, 1)
    outputs = np.arange(size + -size % _BAND).clip(max=size - 1).reshape(-1, _BAND, 1)
    centers = (outputs + 0.5) * scale - 0.5
    reach = min(int((_BAND - 1) * scale + 2 * _LOBES * widening) + 1, source_size)
    first = np.ceil(centers[:, :1] - _LOBES * widening).clip(0, source_size - reach).astype(np.intp)
    columns = first + np.arange(reach)
    distances = (columns - centers) / widening
    weights = np.sinc(distances) * np.sinc(distances / _LOBES) * (np.abs(distances) < _LOBES)
    return columns[:, 0], (weights / weights.sum(axis=2, keepdims=True)).astype(np.float32)
