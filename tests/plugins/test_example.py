"""The layer that docs/plugins.md shows, and a user's own TensorRT library."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from gridsight.core.errors import ModelError
from gridsight.engines.network import Network
from gridsight.engines.plugins import prepare_graph
from gridsight.gpu.device import open_gpu
from gridsight.kernels.plugins.library import compile_library
from tests.plugins import cases, example


@pytest.fixture
def model(tmp_path):
    node, shape = helper.make_node("Mirror", ["x"], ["y"], domain="gridsight", gain=0.5), ["N", 2, 3, 5]
    return cases.save(tmp_path / "mirror.onnx", [node], *([(name, TensorProto.FLOAT, shape)] for name in "xy"))


def test_the_docs_show_these_very_files():
    page = (Path(__file__).parents[2] / "docs/plugins.md").read_text("utf-8")
    for path in (Path(example.__file__), example.Mirror.source):
        assert path.read_text() in page


def test_it_compiles(headers, tmp_path):
    compile_library([example.Mirror.source], "sm_87", headers, tmp_path / "mirror.so")
    assert b"GridsightMirror" in (tmp_path / "mirror.so").read_bytes()


def test_it_runs(plugin_backend, model):
    x = np.arange(60, dtype=np.float32).reshape(2, 2, 3, 5)
    with Network(model, backend=plugin_backend, precision="fp32", max_batch=2) as network:
        np.testing.assert_array_equal(network(x=x)["y"], np.flip(x, 3) / 2)


@pytest.mark.gpu
def test_a_users_library_is_loaded_and_its_content_enters_the_graph(headers, model, tmp_path):
    source, marker, library = tmp_path / "own.c", tmp_path / "loaded", tmp_path / "own.so"
    source.write_text(
        "#include <stdio.h>\nvoid* getPluginRegistry(void);\n"
        f'__attribute__((constructor)) void start(void) {{ if (getPluginRegistry()) fclose(fopen("{marker}", "w")); }}'
    )
    graphs = []
    with open_gpu(0).current():
        for level in ("-O0", "-O2"):
            subprocess.run(["gcc", "-shared", "-fPIC", level, source, "-o", library], check=True)
            graphs.append(prepare_graph(onnx.load(str(model)), [library], open_gpu(0)))
        with pytest.raises(ModelError, match="cannot load the plugin library"):
            prepare_graph(onnx.load(str(model)), [tmp_path / "absent.so"], open_gpu(0))
    assert marker.exists()
    assert graphs[0] != graphs[1]
