import os
import pkgutil
from pathlib import Path

import pytest

from gridsight.gpu.device import gpu_present

# So that a failed assert shows its values in the tests' shared modules too.
pytest.register_assert_rewrite(*(each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)], "tests.")))


def pytest_collection_modifyitems(config, items):
    if not os.environ.get("GRIDSIGHT_SOAK"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("soak")])
        items[:] = [item for item in items if not item.get_closest_marker("soak")]
    if not gpu_present():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Engines take minutes to build, so GRIDSIGHT_TEST_CACHE may name a cache that outlives the run."""
    cache = os.environ.get("GRIDSIGHT_TEST_CACHE") or str(tmp_path_factory.mktemp("cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRIDSIGHT_CACHE_DIR", cache)
        patch.setenv("GRIDSIGHT_NGC_URL", "http://127.0.0.1:0")  # no test may reach the real NGC
        patch.setenv("GRIDSIGHT_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _private_state(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GRIDSIGHT_STATE_DIR", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(scope="session", params=["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def data():
    folder = os.environ.get("GRIDSIGHT_TEST_DATA")
    if not folder:
        pytest.skip("set GRIDSIGHT_TEST_DATA to the folder of real models, photos and clips")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def lpdnet(data):
    return data / "models/lpdnet/LPDNet_usa_pruned_tao5.onnx"


@pytest.fixture(scope="session")
def peoplenet(data):
    return data / "models/peoplenet/peoplenet_derived.onnx"
