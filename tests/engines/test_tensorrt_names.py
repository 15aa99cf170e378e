"""Every TensorRT name in the source, against NVIDIA's real bindings of versions 10 and 11.

The bindings are small wheels, and load beside empty stand-ins for TensorRT's libraries. So nothing can be built or
run, but their classes and enums are the real ones.
"""

import ast
import json
import os
import platform
import re
import sys

import pytest
from uv import find_uv_bin

from tests.programs import CHECKOUT, find_program, run

pytestmark = [
    pytest.mark.once,
    pytest.mark.skipif(
        sys.version_info < (3, 10) or platform.machine() != "x86_64", reason="the bindings need x86 and Python 3.10"
    ),
]

# JetPack 6's, the last 10, and an 11.
VERSIONS = ["10.3.0", "10.16.1.11", "11.4.0.106"]
# What a variable holds or a call returns, anywhere in the files that use TensorRT; then in one file only.
CLASSES = {
    "trt": "tensorrt",
    "tensorrt": "tensorrt",
    "builder": "Builder",
    "parser": "OnnxParser",
    "get_error": "ParserError",
    "config": "IBuilderConfig",
    "profile": "IOptimizationProfile",
    "get_timing_cache": "ITimingCache",
    "_runtime": "Runtime",
    "context": "IExecutionContext",
    "create_engine_inspector": "EngineInspector",
}
CLASSES_IN = {
    "api.py": {"engine": "ICudaEngine", "flags": "NetworkDefinitionCreationFlag", "dtype": "DataType"},
    "build.py": {"network": "INetworkDefinition", "layer": "ILayer", "tensor": "ITensor"},
    "engine.py": {"engine": "ICudaEngine"},
}
# The code reaches these only where api.py's switches allow it.
IMPLICIT_BATCH = {
    *("ICudaEngine.max_batch_size", "ICudaEngine.get_binding_name", "ICudaEngine.num_bindings"),
    "IExecutionContext.execute_async",
}
WEAK_TYPING = {"BuilderFlag.FP16", "BuilderFlag.INT8", "ITensor.set_dynamic_range"}
DROPPED_IN_11 = {"ICudaEngine.has_implicit_batch_dimension", "NetworkDefinitionCreationFlag.EXPLICIT_BATCH"}

PROBE = """
import json, sys
from gridsight.engines.trt import api
import tensorrt_bindings
sys.modules["tensorrt"] = tensorrt_bindings
trt = api.tensorrt()
names = {name: dir(value) for name, value in vars(trt).items() if isinstance(value, type)}
print(json.dumps({
    "names": {**names, "tensorrt": dir(trt)},
    "strongly_typed": api.is_strongly_typed(),
    "implicit_batch": api.has_implicit_batch(trt.ICudaEngine),
    "network_flags": api.network_flags(),
    "types": [api.numpy_type(getattr(trt, name)) for name in ("float32", "float16", "int32", "int64", "bool")],
}))
"""


@pytest.fixture(scope="module", params=VERSIONS)
def bindings(request, tmp_path_factory):
    folder, wheel = tmp_path_factory.mktemp("bindings"), f"tensorrt-cu12-bindings=={request.param}"
    run(find_uv_bin(), "pip", "install", "--python", sys.executable, "--only-binary=:all:", "--target", folder, wheel)
    module, source = folder / "tensorrt_bindings/tensorrt.so", folder / "empty.c"
    needed = re.findall(r" U (?!_?Py)(\w+)$", run(find_program("nm"), "-D", module), re.MULTILINE)
    source.write_text("".join(f"void *{name}() {{ return 0; }}\n" for name in needed))
    run(find_program("gcc"), "-shared", "-fPIC", source, "-o", folder / "empty.so")
    for library in set(re.findall(rb"libnv\w+\.so\.\d+", module.read_bytes())):
        (folder / library.decode()).symlink_to("empty.so")
    paths = {"PYTHONPATH": str(folder), "LD_LIBRARY_PATH": str(folder)}
    found = json.loads(run(sys.executable, "-c", PROBE, env={**os.environ, **paths}, cwd=CHECKOUT))
    return {**found, "major": int(request.param.split(".")[0])}


def last_word(node):
    return last_word(node.func) if isinstance(node, ast.Call) else getattr(node, "attr", getattr(node, "id", None))


def names_in_use():
    """As `Class.attribute`."""
    engines = CHECKOUT / "gridsight/engines"
    for path in (*engines.glob("trt/*.py"), engines / "network.py", engines / "plugins.py"):
        classes = {**CLASSES, **CLASSES_IN.get(path.name, {})}
        nodes = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Attribute)]
        of_the_module = [node.attr for node in nodes if classes.get(last_word(node.value)) == "tensorrt"]
        classes.update({name: name for name in of_the_module if name[0].isupper()})
        for node in nodes:
            if last_word(node.value) in classes:
                yield f"{classes[last_word(node.value)]}.{node.attr}"


def test_every_name_exists_but_for_those_behind_a_switch(bindings):
    used = set(names_in_use())
    assert {"IBuilderConfig.DLA_core", "Runtime.num_DLA_cores", "DeviceType.DLA", "tensorrt.IProfiler"} < used
    existing = {f"{owner}.{name}" for owner, names in bindings["names"].items() for name in names}
    assert used - existing == IMPLICIT_BATCH | (WEAK_TYPING | DROPPED_IN_11 if bindings["major"] > 10 else set())
    assert {"ILogger.log", "IProfiler.report_layer_time"} < existing  # the methods that are overridden


def test_the_switches_read_the_version_rightly(bindings):
    assert bindings["strongly_typed"] == (bindings["major"] > 10)
    assert bindings["network_flags"] == (bindings["major"] == 10)
    assert not bindings["implicit_batch"]
    assert bindings["types"] == ["float32", "float16", "int32", "int64", "bool"]
