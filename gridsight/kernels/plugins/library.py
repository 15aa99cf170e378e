"""Compiles layers and the wrapper into a shared library, against this machine's TensorRT headers."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Sequence

from gridsight.core.errors import DeviceError
from gridsight.core.files import cache_dir, read_checked, write_checked
from gridsight.core.progress import working

HEADERS_VARIABLE = "GRIDSIGHT_TENSORRT_INCLUDE"

_HERE = Path(__file__).parent
_WRAPPER = _HERE / "wrapper.cu"
_SHARED_SOURCES = (_WRAPPER, _HERE / "layer.cuh", _HERE.parent / "half.cuh")
# Without fused multiply-adds, a position rounds as it does in the twin and both pick the same pixel.
_OPTIONS = (
    *("--shared", "--std=c++17", "-O2", "--fmad=false", "-Wno-deprecated-declarations"),
    "--compiler-options=-fPIC,-fvisibility=hidden",
)
_COMPILE_SECONDS = 600


def library(sources: Sequence[Path], arch: str, version: str) -> Path:
    """The library for a GPU such as sm_72 and a TensorRT such as 8.5: precompiled, cached, or compiled now."""
    precompiled = precompiled_path(sources, arch, version)
    cached = cache_dir() / "kernels" / precompiled.name
    if precompiled.is_file():
        return precompiled
    if read_checked(cached):
        return cached
    headers = find_headers()
    if headers_version(headers) != version:
        raise DeviceError(
            f"TensorRT's headers in {headers} are those of {headers_version(headers)}, but TensorRT {version} is in "
            f"use; set {HEADERS_VARIABLE} to the folder of the matching ones"
        )
    with working(f"compiling the custom layers for {arch}"):
        compile_library(sources, arch, headers, cached)
    return cached


def precompiled_path(sources: Sequence[Path], arch: str, version: str) -> Path:
    """Where an image's build stage leaves the library, so that the image needs no compiler and no headers."""
    texts = [path.read_bytes() for path in (*_SHARED_SOURCES, *sources)]
    digest = hashlib.sha256(repr((texts, _OPTIONS)).encode()).hexdigest()[:16]
    return _HERE.parent / "compiled" / f"plugins-{digest}-{platform.machine()}-{arch}-trt{version}.so"


def find_headers() -> Path:
    given = os.environ.get(HEADERS_VARIABLE)
    folders = [given] if given else [f"/usr/include/{platform.machine()}-linux-gnu", "/usr/include"]
    for folder in map(Path, folders):
        if (folder / "NvInferRuntime.h").is_file():
            return folder
    raise DeviceError(
        f"custom layers are compiled against TensorRT's headers, which are not in {' or '.join(folders)}; install "
        f"libnvinfer-dev, or set {HEADERS_VARIABLE} to the folder that holds NvInferRuntime.h"
    )


def headers_version(headers: Path) -> str:
    """Major and minor."""
    text = (headers / "NvInferVersion.h").read_text("utf-8")
    patterns = (rf"#define (?:NV_TENSORRT_{part}|TRT_{part}_ENTERPRISE) +(\d+)" for part in ("MAJOR", "MINOR"))
    return ".".join(re.findall(pattern, text)[0] for pattern in patterns)


def compile_library(sources: Sequence[Path], arch: str, headers: Path, target: Path) -> None:
    if not any(
        re.search(rb"class [\w ]*IPluginV2DynamicExt\s*:", path.read_bytes()) for path in headers.glob("NvI*.h")
    ):
        raise DeviceError(
            f"TensorRT {headers_version(headers)} has no IPluginV2DynamicExt, which custom layers need; use "
            "TensorRT 8.5 to 10, or the cpu backend"
        )
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    nvcc = shutil.which("nvcc", path=toolkit / "bin") or shutil.which("nvcc")
    if nvcc is None:
        raise DeviceError("custom layers are compiled by nvcc; install the CUDA toolkit, or set CUDA_HOME to it")
    with tempfile.TemporaryDirectory() as folder:
        unit, built = Path(folder, "plugins.cu"), Path(folder, "plugins.so")
        unit.write_text("".join(f'#include "{path.resolve()}"\n' for path in (*sources, _WRAPPER)), "utf-8")
        command = [nvcc, *_OPTIONS, f"-arch={arch}", f"-I{_HERE}", f"-I{headers}", str(unit), "-o", str(built)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=_COMPILE_SECONDS)
        if result.returncode:
            raise DeviceError(f"the custom layers do not compile for {arch}:\n{result.stdout}{result.stderr}")
        try:
            write_checked(target, built.read_bytes())
        except OSError as error:
            raise DeviceError(f"cannot keep the custom layers in {target.parent}: {error.strerror}") from None
