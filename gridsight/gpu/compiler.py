"""Compiles kernels with NVRTC, which needs neither a GPU nor a host compiler."""

from __future__ import annotations

import ctypes
import hashlib
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

from gridsight.core.errors import DeviceError
from gridsight.core.files import cache_dir, read_checked, write_checked
from gridsight.gpu.libraries import find_cuda_library

log = logging.getLogger(__name__)

# Without fused multiply-adds, a kernel rounds as its NumPy twin does and both take the same side of a threshold.
_OPTIONS = ("--std=c++17", "--fmad=false")


@lru_cache(maxsize=None)
def cubin(source: Path, arch: str) -> bytes:
    """Machine code for `arch`, such as sm_72: precompiled, cached, or compiled now."""
    precompiled = precompiled_path(source, arch)
    cached = cache_dir() / "kernels" / precompiled.name
    if precompiled.is_file():
        return precompiled.read_bytes()
    if code := read_checked(cached):
        return code
    code = compile_kernel(source, arch)
    try:
        write_checked(cached, code)
    except OSError as error:
        log.warning("cannot cache the compiled kernels: %s", error)
    return code


def precompiled_path(source: Path, arch: str) -> Path:
    """Where an image's build stage leaves the machine code, so that the image needs no compiler."""
    digest = hashlib.sha256((_text(source) + repr(_OPTIONS)).encode()).hexdigest()[:16]
    return source.parent / "compiled" / f"{source.stem}-{digest}-{arch}.cubin"


def compile_kernel(source: Path, arch: str) -> bytes:
    # NVRTC leaves its thread in the C locale, which would make ASCII the caller's default encoding.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_compile, source, arch).result()


def _compile(source: Path, arch: str) -> bytes:
    nvrtc = _nvrtc(arch)
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={arch}")]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), _text(source).encode(), source.name.encode(), 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
            nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
            messages = ctypes.create_string_buffer(size.value)
            nvrtc.nvrtcGetProgramLog(program, messages)
            raise DeviceError(f"{source.name} does not compile for {arch}:\n{messages.value.decode()}")
        nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
        code = ctypes.create_string_buffer(size.value)
        nvrtc.nvrtcGetCUBIN(program, code)
        return code.raw
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _text(source: Path) -> str:
    """The source with its own headers in place, so that a change to one of them changes the digest."""
    return re.sub(r'#include "(.+)"', lambda match: _text(source.parent / match[1]), source.read_text("utf-8"))


def _nvrtc(arch: str) -> ctypes.CDLL:
    for path in find_cuda_library("nvrtc"):
        nvrtc, count = ctypes.CDLL(path), ctypes.c_int()
        nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        supported = (ctypes.c_int * count.value)()
        nvrtc.nvrtcGetSupportedArchs(supported)
        if arch in (f"sm_{number}" for number in supported):
            # NVRTC opens this by its bare name, and its folder is seldom on the loader's path.
            for builtins in sorted(Path(path).parent.glob("libnvrtc-builtins.so.*"))[:1]:
                ctypes.CDLL(str(builtins))
            return nvrtc
    raise DeviceError(
        f"found no NVRTC library that compiles for {arch}; install the CUDA toolkit, or set CUDA_HOME to it"
    )
