import ctypes
import os
from pathlib import Path

import pytest

from gridsight.core.errors import DeviceError
from gridsight.kernels.plugins import BUILT_IN_SOURCES
from gridsight.kernels.plugins.library import (
    HEADERS_VARIABLE,
    compile_library,
    headers_version,
    library,
    precompiled_path,
)

ARCH = "sm_87"  # every toolkit from 11.4 to 13 has it


def write_headers(folder, major):
    """Only what is read before compiling."""
    (folder / "NvInferRuntime.h").write_text("class IPluginV3 : public IVersionedInterface {};")
    (folder / "NvInferVersion.h").write_text(f"#define NV_TENSORRT_MAJOR {major}\n#define NV_TENSORRT_MINOR 0\n")
    return str(folder)


def test_it_is_compiled_once_and_loads_without_tensorrt(headers, tmp_path, monkeypatch):
    monkeypatch.setenv("GRIDSIGHT_CACHE_DIR", str(tmp_path))
    path = library(BUILT_IN_SOURCES, ARCH, headers_version(headers))
    assert ctypes.CDLL(str(path)).gridsight_register
    monkeypatch.setenv(HEADERS_VARIABLE, str(tmp_path / "gone"))
    assert library(BUILT_IN_SOURCES, ARCH, headers_version(headers)) == path
    path.unlink()  # it is mapped
    path.write_bytes(bytes(4096))
    with pytest.raises(DeviceError, match="headers"):
        library(BUILT_IN_SOURCES, ARCH, headers_version(headers))


def test_it_compiles_against_tensorrt_10(tmp_path):
    folder = os.environ.get("GRIDSIGHT_TEST_TENSORRT10_INCLUDE")
    if not folder:
        pytest.skip("set GRIDSIGHT_TEST_TENSORRT10_INCLUDE to the folder of TensorRT's headers, version 10")
    assert headers_version(Path(folder)).startswith("10.")
    compile_library(BUILT_IN_SOURCES, ARCH, Path(folder), tmp_path / "plugins.so")
    assert ctypes.CDLL(str(tmp_path / "plugins.so")).gridsight_register


def test_the_name_changes_with_the_source_the_gpu_and_tensorrt(tmp_path):
    source = tmp_path / "layer.cuh"
    source.write_text("// one")
    names = {precompiled_path([source], *target) for target in (("sm_72", "8.5"), ("sm_87", "8.5"), ("sm_87", "10.3"))}
    source.write_text("// two")
    assert len(names | {precompiled_path([source], "sm_72", "8.5")}) == 4


def test_missing_other_and_too_new_headers_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.setenv(HEADERS_VARIABLE, str(tmp_path))
    with pytest.raises(DeviceError, match="install libnvinfer-dev"):
        library(BUILT_IN_SOURCES, ARCH, "12.0")
    write_headers(tmp_path, 12)
    with pytest.raises(DeviceError, match=r"those of 12\.0, but TensorRT 13\.1 is in use"):
        library(BUILT_IN_SOURCES, ARCH, "13.1")
    with pytest.raises(DeviceError, match=r"TensorRT 12\.0 has no IPluginV2DynamicExt"):
        library(BUILT_IN_SOURCES, ARCH, "12.0")
