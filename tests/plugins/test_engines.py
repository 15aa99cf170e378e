"""Custom layers inside whole networks. Builds are slow, so each graph holds many cases."""

import ctypes
import json
import subprocess
import sys
from contextlib import closing

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from gridsight.core.errors import InputError
from gridsight.core.files import cache_dir
from gridsight.engines.network import Network
from gridsight.engines.plugins import prepare_graph
from gridsight.engines.trt import api
from gridsight.engines.trt.build import BuildOptions
from gridsight.engines.trt.cache import load_engine
from gridsight.engines.trt.engine import Engine
from gridsight.gpu.device import open_gpu
from gridsight.gpu.stream import Stream
from gridsight.kernels.plugins import LAYERS
from tests.plugins import cases

FLOAT = TensorProto.FLOAT


def assert_all_match(found, arrays, precision):
    for index, case in enumerate(cases.CASES):
        outputs = [found[f"{index}.{output}"] for output in range(len(case.layer.outputs))]
        cases.assert_matches(case, outputs, case.expected(arrays), precision)


@pytest.fixture(scope="module")
def open_all(tmp_path_factory, headers):
    """Opens the graph of all cases with TensorRT, which builds it only the first time."""

    def open_network(precision):
        path = cases.save_all(tmp_path_factory.mktemp("cases") / "cases.onnx", precision)
        return Network(path, backend="tensorrt", precision=precision, max_batch=cases.BATCH, max_boxes=40)

    return open_network


@pytest.fixture(scope="module")
def saved_engine(open_all):
    open_all("fp16").close()
    return max((cache_dir() / "engines").glob("cases-fp16-*.engine"), key=lambda path: path.stat().st_mtime)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_every_layer_runs_with_any_batch_and_box_count(plugin_backend, precision, tmp_path):
    path = cases.save_all(tmp_path / "cases.onnx", precision)
    with Network(path, backend=plugin_backend, precision=precision, max_batch=cases.BATCH, max_boxes=40) as network:
        for arrays in (cases.inputs(wild=True), cases.inputs(batch=1, boxes=1)):
            found = network(arrays)
            assert found["0.1"].dtype == np.int64
            assert_all_match(found, arrays, precision)


@pytest.mark.gpu
def test_more_boxes_than_the_engine_takes_are_refused(open_all):
    with open_all("fp32") as network, pytest.raises(InputError, match="max_boxes"):
        network(cases.inputs(boxes=41))


@pytest.mark.gpu
def test_a_saved_engine_runs_in_a_new_process(saved_engine, tmp_path):
    arrays = cases.inputs(batch=2)
    np.savez(tmp_path / "in.npz", **arrays)
    script = (
        "import sys, numpy; from gridsight.engines.network import Network\n"
        "with Network(sys.argv[1]) as network: numpy.savez(sys.argv[3], **network(numpy.load(sys.argv[2])))"
    )
    subprocess.run([sys.executable, "-c", script, saved_engine, tmp_path / "in.npz", tmp_path / "out.npz"], check=True)
    assert_all_match(np.load(tmp_path / "out.npz"), arrays, "fp16")


@pytest.mark.gpu
def test_plugins_run_inside_a_cuda_graph(saved_engine):
    cuda, graph, runnable = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    gpu, before, after = open_gpu(0), cases.inputs(), cases.inputs(wild=True)
    with gpu.current(), closing(Stream(gpu)) as stream, closing(Engine(saved_engine.read_bytes(), "cases")) as engine:
        engine.set_shapes({name: array.shape for name, array in before.items()})
        arrays = {
            one.name: np.zeros(tuple(engine.context.get_tensor_shape(one.name)), one.dtype) for one in engine.tensors
        }
        addresses = {name: stream.constant(array).address for name, array in arrays.items()}
        engine.enqueue(addresses, stream)
        stream.wait()
        handle = ctypes.c_void_p(stream.handle)
        assert cuda.cuStreamBeginCapture_v2(handle, 1) == 0
        engine.enqueue(addresses, stream)
        assert cuda.cuStreamEndCapture(handle, ctypes.byref(graph)) == 0
        assert cuda.cuGraphInstantiateWithFlags(ctypes.byref(runnable), graph, ctypes.c_ulonglong(0)) == 0
        for name, array in after.items():
            stream.upload(addresses[name], np.ascontiguousarray(array, arrays[name].dtype))
        assert cuda.cuGraphLaunch(runnable, handle) == 0
        for name, array in arrays.items():
            stream.download(array, addresses[name])
        stream.wait()
        cuda.cuGraphExecDestroy(runnable)
        cuda.cuGraphDestroy(graph)
    assert_all_match(arrays, after, "fp16")


@pytest.mark.gpu
def test_an_fp16_engine_gives_the_plugins_fp16(headers, tmp_path):
    # TensorRT 8.5 tells formats only where all shapes are static.
    graph, arrays = onnx.load(str(cases.save_all(tmp_path / "cases.onnx", "fp16"))), cases.inputs()
    for value in graph.graph.input:
        value.type.tensor_type.shape.dim[0].dim_value = len(arrays[value.name])
    gpu, as_json = open_gpu(0), api.tensorrt().LayerInformationFormat.JSON
    with gpu.current():
        engine, _ = load_engine(prepare_graph(graph, [], gpu), BuildOptions("fp16", 1, 1 << 30), gpu, "static-cases")
        with closing(engine):
            layers = json.loads(engine.engine.create_engine_inspector().get_engine_information(as_json))["Layers"]
    types = [json.dumps(layer["Inputs"][0]) for layer in layers if "Plugin" in layer["LayerType"]]
    assert len(types) == len(cases.CASES), layers
    assert all("FP16" in one or "Half" in one for one in types), types


def save_flow_block(path, channels, height, width):
    """One level of PWC-Net: warp the second map by the flow, then correlate. Standard nodes ride along."""
    rows, columns = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    weights = {
        "identity": np.stack([columns, rows], -1)[None].astype(np.float32),
        "to_grid": np.array([2 / (width - 1), 2 / (height - 1)], np.float32),
    }
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    nodes = [
        helper.make_node("Transpose", ["flow"], ["pairs"], perm=[0, 2, 3, 1]),
        helper.make_node("Mul", ["pairs", "to_grid"], ["steps"]),
        helper.make_node("Add", ["steps", "identity"], ["grid"]),
        helper.make_node("GridSample", ["second", "grid"], ["warped"], domain="gridsight", align_corners=1),
        helper.make_node("Correlation", ["first", "warped"], ["costs"], domain="flow", max_displacement=4, pad_size=4),
        helper.make_node("LeakyRelu", ["costs"], ["volume"], alpha=0.1),
        helper.make_node("MaxPool", ["first"], ["pooled", "mask"], ceil_mode=1, **window),
        helper.make_node("Shape", ["first"], ["size"]),
        helper.make_node("MaxUnpool", ["pooled", "mask", "size"], ["peaks"], pads=[0, 0, 1, 1], **window),
        helper.make_node("MaxRoiPool", ["first", "boxes"], ["pieces"], pooled_shape=[2, 3], spatial_scale=0.25),
    ]
    maps = ["N", channels, height, width]
    inputs = [("first", FLOAT, maps), ("second", FLOAT, maps), ("flow", FLOAT, ["N", 2, height, width])]
    outputs = [(name, FLOAT, [None] * 4) for name in ("volume", "peaks", "pieces")]
    outputs.append(("mask", TensorProto.INT64, [None] * 4))
    return cases.save(path, nodes, [*inputs, ("boxes", FLOAT, ["R", 5])], outputs, weights)


def test_a_flow_block_finds_the_shift_and_standard_nodes_are_routed(plugin_backend, tmp_path):
    arrays = cases.inputs(batch=2)
    first = arrays["first"]
    # The second map is the first moved 7 right and 2 down. The flow accounts for (5, 3), which leaves (2, -1).
    second, flow = np.roll(first, (2, 7), (2, 3)), np.zeros((2, 2, *first.shape[2:]), np.float32)
    flow[:, 0], flow[:, 1] = 5, 3
    path = save_flow_block(tmp_path / "flow.onnx", *first.shape[1:])
    with Network(path, backend=plugin_backend, max_batch=2) as network:
        found = network(first=first, second=second, flow=flow, boxes=arrays["boxes"])

    inner = np.s_[..., 8:-8, 8:-12]
    best = (4 - 1) * 9 + (4 + 2)
    assert found["volume"][inner].mean((0, 2, 3)).argmax() == best
    np.testing.assert_allclose(found["volume"][:, best][inner], (first**2).mean(1)[inner], rtol=0.08, atol=0.05)
    np.testing.assert_array_equal(found["mask"], arrays["mask0"])
    peaks = np.zeros_like(first)
    peaks.flat[arrays["mask0"]] = first.flat[arrays["mask0"]]
    np.testing.assert_array_equal(found["peaks"], peaks)
    pieces = LAYERS["MaxRoiPool"](pooled_shape=(2, 3), spatial_scale=0.25).twin(first, arrays["boxes"])
    np.testing.assert_array_equal(found["pieces"], pieces[0])
