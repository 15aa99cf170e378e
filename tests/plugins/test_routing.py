import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from gridsight.core.errors import GridsightError, InputError, ModelError, SettingsError
from gridsight.engines.network import Network
from gridsight.engines.routing import route
from tests.plugins import cases
from tests.plugins.test_engines import save_flow_block

FLOAT = TensorProto.FLOAT


def save_one(tmp_path, node, shape=("N", 2, 6, 6), **options):
    inputs = [("x", FLOAT, shape), ("grid", FLOAT, ["N", 3, 3, 2])]
    return cases.save(tmp_path / "one.onnx", [node], inputs, [("y", FLOAT, [None] * 4)], **options)


def operators(path):
    return [node.op_type for node in route(onnx.load(str(path)))[0].graph.node]


def test_the_nodes_that_tensorrt_lacks_become_plugins_and_the_mask_passes_between_them_as_it_is(tmp_path):
    graph, layers = route(onnx.load(str(save_flow_block(tmp_path / "flow.onnx", 3, 9, 7))))
    plugins = {node.op_type: node for node in graph.graph.node if node.domain == "gridsight"}
    names = ["GridSample", "Correlation", "MaxPoolWithMask", "MaxUnpool", "MaxRoiPool"]
    assert list(plugins) == [f"Gridsight{name}" for name in names]
    assert plugins["GridsightMaxUnpool"].input == plugins["GridsightMaxPoolWithMask"].output
    assert layers[3].size == (9, 7)


def test_what_tensorrt_has_is_left_to_it(tmp_path):
    pool = helper.make_node("MaxPool", ["x"], ["y"], kernel_shape=[2, 2])
    assert operators(save_one(tmp_path, pool)) == ["MaxPool"]
    for mode, opset, expected in (("bilinear", 16, "GridSample"), ("linear", 20, "GridsightGridSample")):
        sample = helper.make_node("GridSample", ["x", "grid"], ["y"], mode=mode)
        assert operators(save_one(tmp_path, sample, opset=opset)) == [expected]


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        ("Correlation", "x x", {"max_displacement": 1, "stride_2": 2}, "did you mean 'stride2'"),
        ("Correlation", "x x", {"max_displacement": 4}, "too small"),
        ("Correlation", "x grid", {"max_displacement": 0}, "same shape"),
        ("Correlation", "x", {"max_displacement": 0}, "2 input"),
        ("GridSample", "x grid", {"mode": "bicubic"}, "'bilinear' or 'nearest'"),
        ("MaxRoiPool", "x grid", {"pooled_shape": [2, 2]}, "rows of image index"),
        ("Invented", "x", {}, "no such layer"),
    ],
)
def test_a_node_that_no_kernel_can_take_is_named(tmp_path, operator, inputs, attributes, message):
    node = helper.make_node(operator, inputs.split(), ["y"], "mine", domain="gridsight", **attributes)
    with pytest.raises(ModelError, match=f"the {operator} node 'mine'.*{message}"):
        Network(save_one(tmp_path, node), backend="cpu")


def test_a_dynamic_height_is_refused(tmp_path):
    node = helper.make_node("MaxPool", ["x"], ["y", "mask"], kernel_shape=[2, 2])
    with pytest.raises(ModelError, match="only the first axis dynamic"):
        operators(save_one(tmp_path, node, ["N", 2, "H", 6]))


def test_network_names_what_is_wrong_with_a_call(tmp_path):
    path = save_one(tmp_path, helper.make_node("GridSample", ["x", "grid"], ["y"], domain="gridsight"))
    x, grid = np.ones((2, 2, 6, 6)), np.zeros((2, 3, 3, 2))
    with Network(path, backend="cpu") as network:
        np.testing.assert_array_equal(network({"x": x}, grid=grid)["y"], np.ones((2, 2, 3, 3)))
        for inputs, message in (
            ({"x": x}, r"takes \['x', 'grid'\]"),
            ({"x": x[0], "grid": grid}, "'x' Nx2x6x6 float32 cannot take"),
            ({"x": x.astype(str), "grid": grid}, "cannot take"),
            ({"x": x[:1], "grid": grid}, "same batch size"),
        ):
            with pytest.raises(InputError, match=message):
                network(inputs)
    with pytest.raises(GridsightError, match="closed"):
        network(x=x, grid=grid)
    with pytest.raises(SettingsError, match="has no threshold"):
        Network(path, threshold=0.5)
