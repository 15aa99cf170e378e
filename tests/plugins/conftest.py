import pytest

from gridsight.core.errors import DeviceError
from gridsight.kernels.plugins.library import find_headers


@pytest.fixture(scope="session")
def headers():
    try:
        return find_headers()
    except DeviceError:
        pytest.skip("set GRIDSIGHT_TENSORRT_INCLUDE to the folder of TensorRT's headers")


@pytest.fixture(scope="session")
def plugin_backend(backend, request):
    if backend == "tensorrt":
        request.getfixturevalue("headers")
    return backend
