"""GPU memory for decoded frames, which decoders would overwrite with their next picture."""

from __future__ import annotations

import atexit
import threading
from collections import defaultdict, deque
from functools import lru_cache
from typing import Any

import numpy as np

from gridsight.core.frame import DevicePixels, DevicePlane, HostPlanes
from gridsight.gpu.device import Gpu, driver, open_gpu
from gridsight.gpu.stream import Buffer, Stream, new_event


class _Slot(Buffer):
    def __init__(self) -> None:
        super().__init__()
        self.written = new_event()

    def close(self) -> None:
        self.free()
        self.written = None


class _Lease:
    """An NV12 picture whose memory returns to the pool with the last reference to it."""

    __slots__ = ("_buffer", "_device", "_idle", "_size", "gpu", "planes")

    def __init__(self, device: Gpu, buffer: _Slot, idle: deque[_Slot], size: tuple[int, int], pitch: int) -> None:
        self._device, self._buffer, self._idle, self._size = device, buffer, idle, size
        self.gpu = device.index
        self.planes = DevicePlane(buffer.address, pitch), DevicePlane(buffer.address + pitch * size[1], pitch)

    @property
    def written(self) -> Any:
        return self._buffer.written

    def download(self) -> HostPlanes:
        with self._device.current():
            self.written.synchronize()
            return _download(self.planes, *self._size)

    def __del__(self) -> None:
        # This runs on any thread, at any moment: so no lock and no CUDA call.
        self._idle.append(self._buffer)


class FramePool:
    """Shared by a GPU's decoders. It takes at most a quarter of the GPU's memory; further frames go to the host."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.limit = gpu.memory // 4
        self.allocated = 0
        self._buffers: set[_Slot] = set()
        self._idle: defaultdict[int, deque[_Slot]] = defaultdict(deque)
        self._lock = threading.Lock()
        atexit.register(self._free_all)

    def keep(
        self, stream: Stream, luma: int, chroma: int, pitch: int, width: int, height: int
    ) -> DevicePixels | HostPlanes:
        """A copy of an NV12 picture, queued on `stream` and not waited for. Call it inside `gpu.current()`."""
        luma_size = pitch * height
        size = luma_size + pitch * ((height + 1) // 2)
        idle = self._idle[size]
        try:
            buffer: _Slot | None = idle.pop()
        except IndexError:
            buffer = self._allocate(size)
        if buffer is None:
            stream.wait()
            return _download((DevicePlane(luma, pitch), DevicePlane(chroma, pitch)), width, height)
        lease = _Lease(self.gpu, buffer, idle, (width, height), pitch)
        stream.follow(buffer.written)  # the copy of a frame that was dropped may still be under way
        if chroma == luma + luma_size:
            stream.copy(buffer.address, luma, size)
        else:
            stream.copy(buffer.address, luma, luma_size)
            stream.copy(buffer.address + luma_size, chroma, size - luma_size)
        stream.record(buffer.written)
        return lease

    def trim(self) -> None:
        """Frees what no frame uses. Call it inside `gpu.current()`."""
        with self._lock:
            for idle in list(self._idle.values()):
                for _ in range(len(idle)):
                    try:
                        buffer = idle.pop()
                    except IndexError:
                        break
                    self.allocated -= buffer.size
                    self._buffers.discard(buffer)
                    buffer.close()

    def _allocate(self, size: int) -> _Slot | None:
        with self._lock:
            if self.allocated + size > self.limit:
                return None
            try:
                buffer = _Slot()
                buffer.reserve(size)
            except driver().MemoryError:
                return None
            self.allocated += size
            self._buffers.add(buffer)
        return buffer

    def _free_all(self) -> None:
        # Left to the interpreter's end, PyCUDA would free them without their context, and warn.
        with self._lock, self.gpu.current():
            self.limit = 0
            self._idle.clear()
            for buffer in self._buffers:
                buffer.close()


_creating = threading.Lock()
_pool = lru_cache(maxsize=None)(lambda gpu: FramePool(open_gpu(gpu)))


def frame_pool(gpu: int) -> FramePool:
    with _creating:
        return _pool(gpu)


def _download(planes: tuple[DevicePlane, DevicePlane], width: int, height: int) -> HostPlanes:
    rows, columns = (height + 1) // 2, (width + 1) // 2
    luma, chroma = np.empty((height, planes[0].pitch), np.uint8), np.empty((rows, planes[1].pitch), np.uint8)
    driver().memcpy_dtoh(luma, planes[0].address)
    driver().memcpy_dtoh(chroma, planes[1].address)
    return luma[:, :width], chroma[:, : 2 * columns].reshape(rows, columns, 2)
