"""The hardware JPEG decoder of data-centre GPUs (A100, A30, H100 and later), through nvJPEG."""

from __future__ import annotations

import ctypes
from functools import lru_cache
from typing import NamedTuple, Sequence

from gridsight.core.frame import DevicePlane
from gridsight.gpu.device import Gpu
from gridsight.gpu.libraries import find_cuda_library
from gridsight.gpu.stream import Stream

_BACKEND_HARDWARE, _OUTPUT_BGR_INTERLEAVED = 3, 6
# With it, the pixels are libjpeg's, so a photo gives the same boxes whichever decoder takes it.
_INTERPOLATE_CHROMA = 1 << 5


class _Image(ctypes.Structure):
    _fields_ = (("channel", ctypes.c_void_p * 4), ("pitch", ctypes.c_size_t * 4))


class JpegTask(NamedTuple):
    data: bytes
    width: int
    height: int
    target: DevicePlane


@lru_cache(maxsize=None)
def _open(gpu: Gpu) -> tuple[str, ctypes.c_void_p] | None:
    """The library's path and a handle, which all decoders share."""
    if gpu.integrated:  # JetPack's libnvjpeg is another library of the same name
        return None
    for path in find_cuda_library("nvjpeg"):
        handle = ctypes.c_void_p()
        if not ctypes.CDLL(path).nvjpegCreateEx(
            _BACKEND_HARDWARE, None, None, _INTERPOLATE_CHROMA, ctypes.byref(handle)
        ):
            return path, handle
    return None


class JpegDecoder:
    """Make it, use it and close it inside `gpu.current()`."""

    def __init__(self, stream: Stream, path: str, handle: ctypes.c_void_p) -> None:
        self._stream, self._handle, self._state = ctypes.c_void_p(stream.handle), handle, ctypes.c_void_p()
        # Quick calls keep the interpreter lock: getting it back would cost more than they do.
        self._library, self._quick = ctypes.CDLL(path), ctypes.PyDLL(path)
        self._batch_size = 0

    @classmethod
    def open(cls, stream: Stream) -> JpegDecoder | None:
        """None where the GPU has no such decoder, or nvJPEG is not installed."""
        opened = _open(stream.gpu)
        return cls(stream, *opened) if opened else None

    def enqueue(self, tasks: Sequence[JpegTask]) -> bool:
        """Decodes to BGR. False if it refuses any of the files; then no target holds a picture."""
        count, library, handle = len(tasks), self._library, self._handle
        if not all(map(self._fits, tasks)):
            return False
        if not self._state and library.nvjpegJpegStateCreate(handle, ctypes.byref(self._state)):
            return False
        if count != self._batch_size:
            library.nvjpegDecodeBatchedInitialize(handle, self._state, count, 1, _OUTPUT_BGR_INTERLEAVED)
        files = (ctypes.c_char_p * count)(*(task.data for task in tasks))
        sizes = (ctypes.c_size_t * count)(*(len(task.data) for task in tasks))
        images = (_Image * count)()
        for image, task in zip(images, tasks):
            image.channel[0], image.pitch[0] = task.target
        failed = library.nvjpegDecodeBatched(handle, self._state, files, sizes, images, self._stream)
        self._batch_size = 0 if failed else count
        return not failed

    def close(self) -> None:
        if self._state:
            self._library.nvjpegJpegStateDestroy(self._state)
            self._state = ctypes.c_void_p()

    def _fits(self, task: JpegTask) -> bool:
        """Two parsers can read two sizes from a damaged header, and nvJPEG would write past the target."""
        components, subsampling, widths, heights = ((ctypes.c_int * 4)() for _ in range(4))
        file = task.data, ctypes.c_size_t(len(task.data))
        failed = self._quick.nvjpegGetImageInfo(self._handle, *file, components, subsampling, widths, heights)
        return not failed and (widths[0], heights[0]) == (task.width, task.height)
