"""Each kernel against its twin, without an engine: here the precision is certain, and a memory check is quick."""

import ctypes

import numpy as np
import pytest

from gridsight.gpu.device import open_gpu
from gridsight.gpu.stream import Stream
from gridsight.kernels.plugins import BUILT_IN_SOURCES, Kind
from gridsight.kernels.plugins.layer import PREFIX
from gridsight.kernels.plugins.library import headers_version, library
from tests.plugins import cases

pytestmark = pytest.mark.gpu


class Tensor(ctypes.Structure):
    _fields_ = [("address", ctypes.c_void_p), ("sizes", ctypes.c_int * 4)]


def launch(plugins, stream, case, arrays, precision):
    layer = case.layer
    real = np.float16 if precision == "fp16" else np.float32
    types = {Kind.REAL: real, Kind.COORDINATES: np.float32, Kind.INDICES: np.int32}
    inputs = [arrays[name].astype(types[kind]) for name, kind in zip(case.inputs, layer.inputs)]
    shapes = layer.shapes(*(array.shape for array in inputs))
    outputs = [np.full(shape, 77, types[kind]) for shape, kind in zip(shapes, layer.outputs)]
    sources, results = (
        (Tensor * len(group))(*(Tensor(stream.constant(one).address, (*one.shape, 1, 1, 1)[:4]) for one in group))
        for group in (inputs, outputs)
    )
    name, words = (PREFIX + case.operator).encode(), (ctypes.c_int * 32)(*layer.words())
    assert not plugins.gridsight_launch(
        name, precision == "fp16", sources, results, words, ctypes.c_void_p(stream.handle)
    )
    for array, tensor in zip(outputs, results):
        stream.download(array, tensor.address)
    stream.wait()
    return outputs


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("operator", sorted({case.operator for case in cases.CASES}))
def test_kernel_matches_its_twin(headers, operator, precision):
    gpu, arrays = open_gpu(0), cases.inputs(wild=True)
    plugins = ctypes.CDLL(str(library(BUILT_IN_SOURCES, gpu.arch, headers_version(headers))))
    with gpu.current():
        stream = Stream(gpu)
        try:
            for case in (case for case in cases.CASES if case.operator == operator):
                found = launch(plugins, stream, case, arrays, precision)
                cases.assert_matches(case, found, case.expected(arrays), precision)
        finally:
            stream.close()
