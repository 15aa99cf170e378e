"""Takes pictures from a Jetson's video memory (NVMM) into CUDA's without passing through the CPU."""

from __future__ import annotations

import ctypes
import struct
from contextlib import ExitStack
from ctypes import byref, c_void_p
from functools import lru_cache
from typing import Any

from gridsight.core.errors import DeviceError
from gridsight.core.frame import DevicePixels, HostPlanes
from gridsight.gpu.stream import Stream
from gridsight.media.video.gstreamer import mapped, size_of
from gridsight.media.video.pool import frame_pool

CAPS = "video/x-raw(memory:NVMM),format=NV12"
_LIBRARIES = ("libnvbufsurface.so.1.0.0", "/usr/lib/aarch64-linux-gnu/tegra/libnvbufsurface.so")
# Byte offsets in NvBufSurface, and in the first NvBufSurfaceParams of its list. Later fields vary by release.
_SURFACE_LIST, _CHROMA_PITCH, _EGL_IMAGE = 24, 88, 312
_PITCHED_FRAME = 1


class _EglFrame(ctypes.Structure):
    """CUeglFrame."""

    _fields_ = [
        ("planes", c_void_p * 3),
        *[(name, ctypes.c_uint) for name in ("width", "height", "depth", "pitch", "plane_count", "channels")],
        *[(name, ctypes.c_uint) for name in ("frame_type", "color_format", "element_format")],
    ]


@lru_cache(maxsize=None)
def _libraries() -> tuple[Any, Any]:
    for name in _LIBRARIES:
        try:
            return ctypes.CDLL(name), ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            problem = error
    raise DeviceError(str(problem))


class NvmmReader:
    """The copy, on the GPU, frees the decoder's few buffers at once and lets frames outlive it."""

    def __init__(self) -> None:
        self._surfaces, self._cuda = _libraries()
        self._pool = frame_pool(0)
        with self._pool.gpu.current():
            self._stream = Stream(self._pool.gpu)

    def keep(self, sample: Any) -> DevicePixels | HostPlanes:
        size = size_of(sample)
        with mapped(sample) as memory, self._pool.gpu.current(), ExitStack() as undo:
            # The buffer holds an NvBufSurface, not pixels. A copy of it points to the same list.
            surface = ctypes.create_string_buffer(bytes(memory))
            (parameters,) = struct.unpack_from("P", surface, _SURFACE_LIST)
            if not parameters or struct.unpack("2I", ctypes.string_at(parameters, 8)) != size:
                raise DeviceError("an NVMM buffer is not laid out as expected")
            _call(self._surfaces.NvBufSurfaceMapEglImage, surface, 0)
            undo.callback(self._surfaces.NvBufSurfaceUnMapEglImage, surface, 0)
            image, resource, frame = c_void_p.from_address(parameters + _EGL_IMAGE), c_void_p(), _EglFrame()
            _call(self._cuda.cuGraphicsEGLRegisterImage, byref(resource), image, 0)
            undo.callback(self._cuda.cuGraphicsUnregisterResource, resource)
            _call(self._cuda.cuGraphicsResourceGetMappedEglFrame, byref(frame), resource, 0, 0)
            chroma_pitch = ctypes.c_uint.from_address(parameters + _CHROMA_PITCH).value
            if (frame.frame_type, frame.plane_count, frame.pitch) != (_PITCHED_FRAME, 2, chroma_pitch):
                raise DeviceError("an NVMM picture is not pitch-linear NV12")
            undo.callback(self._stream.wait)  # for the copy, before the decoder has its buffer back
            return self._pool.keep(self._stream, frame.planes[0], frame.planes[1], frame.pitch, *size)

    def close(self) -> None:
        with self._pool.gpu.current():
            self._stream.close()
            self._pool.trim()


def _call(function: Any, *arguments: Any) -> None:
    status = function(*arguments)
    if status:
        raise DeviceError(f"{function.__name__} failed with status {status}")
