"""Launches preprocess.cu."""

from __future__ import annotations

import math
import struct
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Sequence, get_args

import numpy as np

from gridsight.core.frame import ColorMatrix, DevicePlane, PixelFormat, yuv_to_rgb
from gridsight.core.job import Job, Rect
from gridsight.gpu.stream import Stream
from gridsight.gpu.upload import Uploaded
from gridsight.kernels.preprocess import InputSpec
from gridsight.settings.model import Filter

SOURCE = Path(__file__).with_name("preprocess.cu")

# The two halves of `struct Source`: what changes with every frame, and what a camera's frames share.
_ADDRESSES = struct.Struct("<3Q3i2i")
_GEOMETRY = struct.Struct("<i8i6i12i")
_SOURCE_SIZE = _ADDRESSES.size + _GEOMETRY.size
_TILE, _BLOCK_ROWS, _TAPS_BLOCK = 32, 8, 128
# The fixed point of cv2.transform, which the twin converts colours with.
_COLOR_BITS, _ROUNDING = 10, (0, 0, 0, 0.5)
_NO_PLANE = DevicePlane(0, 0)


class _Geometry(NamedTuple):
    packed: bytes
    table_sizes: tuple[int, int]


class Preprocessor:
    """Writes batches into the network's input on the device."""

    def __init__(self, stream: Stream, spec: InputSpec, dtype: str, max_batch: int) -> None:
        self._stream, self._spec = stream, spec
        self._make_taps = stream.kernel(SOURCE, "resize_taps", "PPi")
        self._preprocess = stream.kernel(SOURCE, f"preprocess_{dtype}", "PPPPiii")
        self._mix = stream.constant(spec.mix)
        self._sources = stream.buffer(max_batch * _SOURCE_SIZE)
        self._tables = stream.buffer()

    def enqueue(self, jobs: Sequence[Job], planes: Uploaded, input_address: int) -> None:
        spec, sources, table_end = self._spec, bytearray(), 0
        for job in jobs:
            frame = job.frame
            geometry = _geometry(
                spec,
                job.region,
                frame.width,
                frame.height,
                frame.rotation,
                frame.format,
                frame.matrix,
                frame.full_range,
            )
            addresses, pitches = zip(*(*planes[frame], _NO_PLANE, _NO_PLANE)[:3])
            sources += _ADDRESSES.pack(*addresses, *pitches, table_end, table_end + geometry.table_sizes[0])
            sources += geometry.packed
            table_end += sum(geometry.table_sizes)
        self._tables.reserve(4 * table_end)
        self._stream.upload(self._sources.address, np.frombuffer(sources, np.uint8))

        tables = self._sources.address, self._tables.address
        taps_grid = (math.ceil(max(spec.width, spec.height) / _TAPS_BLOCK), 2, len(jobs))
        self._make_taps(taps_grid, (_TAPS_BLOCK, 1, 1), *tables, get_args(Filter).index(spec.filter))
        grid = (math.ceil(spec.width / _TILE), math.ceil(spec.height / _TILE), len(jobs))
        shape = len(spec.mix), spec.width, spec.height
        self._preprocess(grid, (_TILE, _BLOCK_ROWS, 1), *tables, self._mix.address, input_address, *shape)


@lru_cache(maxsize=256)
def _geometry(
    spec: InputSpec,
    crop: Rect,
    width: int,
    height: int,
    rotation: int,
    format: PixelFormat,
    matrix: ColorMatrix,
    full_range: bool,
) -> _Geometry:
    target = spec.placement(crop.width, crop.height)
    taps_x, taps_y = (
        _taps(spec.filter, crop.width, target.width),
        _taps(spec.filter, crop.height, target.height),
    )
    along_x, against_x = (crop.x, 1, 0), (width - 1 - crop.x, -1, 0)
    along_y, against_y = (crop.y, 0, 1), (height - 1 - crop.y, 0, -1)
    stored = {
        0: along_x + along_y,
        90: along_y + against_x,
        180: against_x + against_y,
        270: against_y + along_x,
    }
    packed = _GEOMETRY.pack(
        get_args(PixelFormat).index(format),
        *(crop.width, target.width, target.x, taps_x),
        *(crop.height, target.height, target.y, taps_y),
        *stored[rotation],
        *np.rint((yuv_to_rgb(matrix, full_range) + _ROUNDING) * (1 << _COLOR_BITS)).astype(int).flat,
    )
    return _Geometry(packed, ((2 + taps_x) * target.width, (2 + taps_y) * target.height))


def _taps(filter: Filter, source_size: int, size: int) -> int:
    support = 3 * max(source_size / size, 1) if filter == "lanczos" else 1
    return 2 * math.ceil(support) + 1
