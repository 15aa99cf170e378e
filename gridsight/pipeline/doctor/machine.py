"""The board, its libraries, decoders and encoders."""

from __future__ import annotations

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Iterator

from gridsight.core.errors import DeviceError
from gridsight.core.files import cache_dir, state_dir
from gridsight.engines.cpu import usable_cores
from gridsight.engines.trt import api
from gridsight.engines.trt.backend import dla_cores
from gridsight.gpu.compiler import cubin
from gridsight.gpu.device import driver, gpu_present, is_jetson, open_gpu
from gridsight.gpu.jpeg import JpegDecoder
from gridsight.kernels import cluster_gpu, preprocess_gpu
from gridsight.kernels.once import gpu_stream
from gridsight.pipeline.doctor import selftest
from gridsight.pipeline.doctor.checks import Check

_JETPACK_OF_L4T = {35: 5, 36: 6, 38: 7, 39: 7}


def checks() -> Iterator[Check]:
    yield Check("board", _board)
    if is_jetson():
        yield Check("JetPack", lambda: jetpack(Path("/etc/nv_tegra_release").read_text()))
    yield Check("CPU backend", lambda: f"ONNX Runtime {version('onnxruntime')}, {usable_cores()} cores")
    yield Check("CUDA", _cuda, optional=not gpu_present())
    if gpu_present():
        yield Check("TensorRT", lambda: str(api.tensorrt().__version__))
        yield Check("kernels", _kernels)
        yield Check("DLA", _dla, optional=True)
        yield Check("hardware JPEG decoder", _jpeg, optional=True)
    yield Check("custom layers", selftest.custom_layers_library, optional=True)
    yield Check("software video", lambda: f"PyAV {version('av')}")
    yield Check("hardware video decoder", selftest.hardware_decoder, optional=True)
    yield Check("hardware video encoder", selftest.hardware_encoder, optional=True)
    yield Check("cache", lambda: _writable(cache_dir(), "GRIDSIGHT_CACHE_DIR"))
    yield Check("state", lambda: _writable(state_dir(), "GRIDSIGHT_STATE_DIR"))


def jetpack(release_file: str) -> str:
    found = re.search(r"R(\d+) .*?REVISION: ([\d.]+)", release_file)
    if not found or int(found[1]) < min(_JETPACK_OF_L4T):
        raise DeviceError(f"'{release_file.split(',')[0].strip()}' is not L4T R35 or later; flash JetPack 5.1 or later")
    return f"{_JETPACK_OF_L4T.get(int(found[1]), 'a later one')} (L4T R{found[1]}.{found[2]})"


def _board() -> str:
    model = Path("/proc/device-tree/model")
    name = model.read_text().strip("\0\n") if model.exists() else platform.machine()
    return f"{name}, {platform.system()} {platform.release()}, Python {platform.python_version()}"


def _cuda() -> str:
    if not gpu_present():
        raise DeviceError(
            "no NVIDIA GPU is visible; if there is one, install its driver, and in Docker use the NVIDIA runtime"
        )
    number = driver().get_driver_version()
    gpus = [open_gpu(index) for index in range(driver().Device.count())]
    described = ", ".join(f"{gpu.name} ({gpu.arch}, {gpu.memory / 2**30:.0f} GiB)" for gpu in gpus)
    return f"driver {number // 1000}.{number % 1000 // 10}: {described}"


def _kernels() -> str:
    arch = open_gpu(0).arch
    for source in (preprocess_gpu.SOURCE, cluster_gpu.SOURCE):
        cubin(source, arch)
    return f"compiled for {arch}"


def _dla() -> str:
    if not dla_cores():
        raise DeviceError("only Jetson Xavier and Orin (not Nano) have one; there, install nvidia-l4t-dla-compiler")
    return f"{dla_cores()} core(s)"


def _jpeg() -> str:
    with gpu_stream() as stream:
        if JpegDecoder.open(stream) is None:
            raise DeviceError("the CPU decodes photos; on an A100, A30, H100 or later, install nvJPEG (CUDA toolkit)")
    return "nvJPEG"


def _writable(folder: Path, variable: str) -> str:
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise DeviceError(f"{folder} cannot be written; set {variable} to a folder that can")
    return str(folder)
