"""Gets a batch's frames onto the GPU, from wherever they are."""

from __future__ import annotations

from typing import Dict, Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gridsight.core.frame import DevicePlane, Frame, JpegPixels, Pixels
from gridsight.gpu.jpeg import JpegDecoder, JpegTask
from gridsight.gpu.stream import Stream

Uploaded = Dict[Frame, Sequence[DevicePlane]]

_4K_BGR_BYTES, _MOST_4K_PICTURES_TO_KEEP = 3840 * 2160 * 3, 16
_JPEG_ALIGNMENT = 256


class Uploader:
    """Make it, use it and close it inside `gpu.current()`."""

    def __init__(self, stream: Stream, max_batch: int) -> None:
        self._stream = stream
        self._copies, self._decoded = stream.buffer(), stream.buffer()
        self._bytes_to_keep = min(max_batch, _MOST_4K_PICTURES_TO_KEEP) * _4K_BGR_BYTES
        self._jpeg = JpegDecoder.open(stream)
        self.decodes_jpeg = self._jpeg is not None

    def enqueue(self, frames: Iterable[Frame]) -> Uploaded:
        """Valid until the next call. The frames must stay referenced until the stream has finished."""
        unique = dict.fromkeys(frames)
        planes = self._decode(unique)
        for frame in unique:
            pixels = frame.gpu_pixels
            if pixels and pixels.gpu == self._stream.gpu.index:
                self._stream.follow(pixels.written)
                planes[frame] = pixels.planes
        return {**planes, **self._copy([frame for frame in unique if frame not in planes])}

    def trim(self) -> None:
        """After the stream has finished: one huge photo must not hold its memory for ever."""
        for buffer in (self._copies, self._decoded):
            if buffer.size > self._bytes_to_keep:
                buffer.free()

    def close(self) -> None:
        if self._jpeg:
            self._jpeg.close()

    def _decode(self, frames: Iterable[Frame]) -> Uploaded:
        """What the decoder refuses is left out, for the CPU to decode or explain."""
        files = {frame: frame.pixels.data for frame in frames if isinstance(frame.pixels, JpegPixels)}
        if not files or self._jpeg is None:
            return {}
        pitches = [-(-3 * frame.stored_width // _JPEG_ALIGNMENT) * _JPEG_ALIGNMENT for frame in files]
        self._decoded.reserve(sum(pitch * frame.stored_height for frame, pitch in zip(files, pitches)))
        address, tasks = self._decoded.address, {}
        for (frame, data), pitch in zip(files.items(), pitches):
            tasks[frame] = JpegTask(data, frame.stored_width, frame.stored_height, DevicePlane(address, pitch))
            address += pitch * frame.stored_height
        if self._jpeg.enqueue(list(tasks.values())):
            return {frame: [task.target] for frame, task in tasks.items()}
        return {frame: [task.target] for frame, task in tasks.items() if len(tasks) > 1 and self._decode_alone(task)}

    def _decode_alone(self, task: JpegTask) -> bool:
        self._stream.wait()
        return self._jpeg is not None and self._jpeg.enqueue([task])

    def _copy(self, frames: Sequence[Frame]) -> Uploaded:
        spans = {frame: [_span(plane) for plane in frame.host_planes()] for frame in frames}
        self._copies.reserve(sum(span.size for pieces in spans.values() for span, _ in pieces))
        address = self._copies.address
        planes: Uploaded = {}
        for frame, pieces in spans.items():
            planes[frame] = uploaded = []
            for span, pitch in pieces:
                self._stream.upload(address, span)
                uploaded.append(DevicePlane(address, pitch))
                address += span.size
        return planes


def _span(plane: Pixels) -> tuple[Pixels, int]:
    """The plane's bytes, with the padding between its rows, and its pitch."""
    row_bytes, pitch = plane[0].size, plane.strides[0]
    if not (plane[0].flags.c_contiguous and row_bytes <= pitch <= 2 * row_bytes):
        return np.ascontiguousarray(plane).reshape(-1), row_bytes
    return as_strided(plane, (pitch * (len(plane) - 1) + row_bytes,), (1,)), pitch
