import locale
from pathlib import Path

import pytest

import gridsight.kernels
from gridsight.core.errors import DeviceError
from gridsight.gpu.compiler import compile_kernel, precompiled_path
from gridsight.gpu.libraries import find_cuda_library

SOURCES = sorted(Path(gridsight.kernels.__file__).parent.glob("*.cu"))


def compile_or_skip(source, arch):
    try:
        return compile_kernel(source, arch)
    except DeviceError as error:
        if "found no NVRTC" in str(error):
            pytest.skip(f"no NVRTC for {arch} among {list(find_cuda_library('nvrtc'))}: install nvidia-cuda-nvrtc-cu11")
        raise


@pytest.mark.parametrize("arch", ["sm_72", "sm_87", "sm_90"])
@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
def test_every_kernel_compiles_in_both_precisions(source, arch):
    encoding = locale.getpreferredencoding(False)
    code = compile_or_skip(source, arch)
    assert locale.getpreferredencoding(False) == encoding
    assert code.startswith(b"\x7fELF")
    assert f"{source.stem}_float32".encode() in code
    assert f"{source.stem}_float16".encode() in code


def test_a_broken_kernel_shows_the_compilers_message(tmp_path):
    (tmp_path / "broken.cu").write_text("__global__ void kernel() { undeclared_name = 1; }")
    with pytest.raises(DeviceError, match="undeclared_name"):
        compile_or_skip(tmp_path / "broken.cu", "sm_87")


def test_a_changed_header_outdates_the_compiled_kernel(tmp_path):
    (tmp_path / "a.cu").write_text('#include "a.cuh"')
    (tmp_path / "a.cuh").write_text("int a;")
    before = precompiled_path(tmp_path / "a.cu", "sm_72")
    (tmp_path / "a.cuh").write_text("int b;")
    assert precompiled_path(tmp_path / "a.cu", "sm_72") != before
