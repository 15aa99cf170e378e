"""The pair as people have it: old forms, odd encodings, mistakes, and the command."""

import json
import subprocess
import sys

import numpy as np
import pytest

from gridsight.core.errors import ModelError
from gridsight.engines.caffe import layer_type, read_caffe, registry
from gridsight.engines.caffe.weights import caffemodel_class
from gridsight.engines.network import Network
from tests.caffe.seeded import assert_close, layer, noise, source, write_pair, write_weights

SOURCE = source(1, 3, 8, 9)
CONV = layer("Convolution", "convolution_param { num_output: 2 kernel_size: 1 bias_term: false }")
X = noise(4, 3, 8, 9)


def outputs(path, **options):
    with Network(path, backend="cpu", **options) as network:
        return network(x=X)


def convert(tmp_path, text):
    (tmp_path / "net.prototxt").write_text(text)
    return read_caffe(write_weights(tmp_path / "net.caffemodel", {}))


def test_every_unknown_layer_is_named_at_once(tmp_path):
    text = layer("Invented", "invented_param { depth: 2 inner { mode: DEEP } }", tops="a") + layer("ReLU", "", "a", "b")
    with pytest.raises(ModelError, match=r"(?s)2 layer.*'a' of type Invented.*'y' of type Python/Own"):
        convert(tmp_path, SOURCE + text + layer("Python", "python_param { module: 'm' layer: 'Own' }", "b"))


def test_a_registered_type_gets_its_own_parameters(tmp_path, monkeypatch):
    for table, key in ((registry.LAYER_TYPES, "Swish"), (registry.BLOCKS, "swish_param")):
        monkeypatch.setitem(table, key, {})

    @layer_type("Swish", swish_param={"beta": 1.0})
    def swish(graph, param, source):
        return graph.node("Mul", source, graph.node("Sigmoid", graph.node("Mul", source, param.beta)))

    weights, _ = write_pair(tmp_path, SOURCE + layer("Swish", "swish_param { beta: 3 }") + layer("Swish", tops="z"))
    found = outputs(weights)
    assert_close(found["y"], X / (1 + np.exp(-3 * X)))
    assert_close(found["z"], X / (1 + np.exp(-X)))


def test_training_layers_are_dropped(tmp_path):
    text = (
        source(1, 1, name="label")
        + layer("Augment", "include { phase: TRAIN } augment_param { flip: true }", "x", "x")
        + layer("ReLU", "exclude { phase: TEST }", "x", "x", "a")
        + layer("ReLU", "include { stage: 'val' }", "x", "x", "b")
        + layer("TanH", "include { phase: TEST not_stage: 'val' }")
        + layer("SoftmaxWithLoss", "loss_param { ignore_label: 11 }", "y label", "loss")
        + layer("Accuracy", "", "y label", "accuracy")
        + layer("AbsVal", tops="spare")
        + layer("Silence", "", "spare", "", "quiet")
    )
    found = outputs(write_pair(tmp_path, SOURCE + text)[0])
    assert list(found) == ["y"]
    assert_close(found["y"], np.tanh(X))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            layer("Pooling", "pooling_param { kernel_size: 2 torch_pooling: true }"),
            "line 5: the parameter 'torch_pooling' is not",
        ),
        (layer("ReLU", "relu_param { limit { top: 6 } }"), "the parameter 'limit' is not"),
        (layer("ReLU", "", "absent"), "layer 'y': no input .* 'absent'"),
        (layer("ReLU", "", "x x"), "cannot take 2 bottom"),
        (layer("ReLU", "", "x", "y z"), "gives 1 top"),
        (layer("Pooling"), "kernel_size is missing"),
        (layer("Pooling", "pooling_param { kernel_size: 1 stride: 2 }"), "no pixel"),
        (layer("Tile", "tile_param { axis: 4 tiles: 2 }"), "has no axis 4"),
        (layer("Upsample", "", "x x"), "must be the mask"),
        (layer("BN"), "INFERENCE"),
        (layer("Reshape", "reshape_param { shape { dim: 0 dim: 5 dim: -1 } }"), "cannot become"),
        (layer("Tile", "tile_param { tiles: 2 }", tops="t") + layer("Eltwise", "", "x t"), "one shape"),
        (
            layer("Tile", "tile_param { tiles: 2 }", tops="t") + layer("Concat", "concat_param { axis: 2 }", "x t"),
            "cannot take",
        ),
        (CONV, r"needs weights of the shapes \[\(2, 3, 1, 1\)\], but net.caffemodel has none"),
        ("layer { name: ", "not a valid prototxt"),
        ("", "holds no layers"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(ModelError, match=message):
        convert(tmp_path, SOURCE + text)


def test_weights_of_another_network_or_cut_short_are_refused(tmp_path):
    weights, _ = write_pair(tmp_path, SOURCE + CONV)
    weights.write_bytes(weights.read_bytes()[:-5])
    with pytest.raises(ModelError, match="cut short"):
        read_caffe(weights)
    with pytest.raises(ModelError, match="belong together"):
        read_caffe(write_weights(weights, {"y": [noise(3, 2, 1, 1)]}))


@pytest.mark.parametrize(("store", "dtype"), [("data", "f4"), ("double_data", "f8"), ("raw_data", "f2")])
def test_the_old_format_and_other_number_types(tmp_path, store, dtype):
    matrix, net = noise(2, 216).astype(dtype), caffemodel_class()()
    net.layers.add(name=b"fc").blobs.add(num=1, channels=1, height=2, width=216, **{store: [matrix.tobytes()]})
    (tmp_path / "old.caffemodel").write_bytes(net.SerializeToString())
    (tmp_path / "old.prototxt").write_text(
        'input: "x" input_dim: 10 input_dim: 3 input_dim: 8 input_dim: 9\n'
        'layers { name: "fc" type: INNER_PRODUCT bottom: "x" top: "y" blobs_lr: 1\n'
        "  inner_product_param { num_output: 2 bias_term: false } }\n"
        'layers { name: "relu" type: RELU bottom: "y" top: "y" }\n'
        'layers { name: "loss" type: SOFTMAX_LOSS bottom: "y" bottom: "label" }'
    )
    assert_close(outputs(tmp_path / "old.prototxt")["y"], np.maximum(X.reshape(4, -1) @ matrix.T, 0))


def test_a_file_from_windows_reads_the_same(tmp_path):
    weights, _ = write_pair(tmp_path, SOURCE + CONV)
    clean = read_caffe(weights)
    weights.with_suffix(".prototxt").unlink()
    text = ("\n" + SOURCE + "\n\n" + CONV).replace("\n", " \r\n")
    (tmp_path / "NET.PROTOTXT").write_bytes(text.encode("utf-8-sig") + "# café".encode("cp1252"))
    assert read_caffe(weights) == clean


def test_the_other_file_is_found_only_where_there_is_no_doubt(tmp_path):
    weights = write_pair(tmp_path, SOURCE + CONV)[0].rename(tmp_path / "snapshot.caffemodel")
    expected, prototxt = read_caffe(weights), tmp_path / "net.prototxt"
    assert read_caffe(prototxt) == expected
    (tmp_path / "solver.prototxt").write_text("base_lr: 0.01")
    with pytest.raises(ModelError, match=r"several: net\.prototxt, solver\.prototxt"):
        read_caffe(weights)
    assert outputs(weights, prototxt=prototxt)["y"].shape == (4, 2, 8, 9)
    prototxt.rename(tmp_path / "deploy.prototxt")
    assert read_caffe(weights) == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("9, 8, 1, 0.05, 2, 0.025, 30, 2", {"coverage_threshold": 0.05, "min_samples": 2, "min_cluster_height": 30}),
        ("9,8,1,0.4,3,0.1,22", {"coverage_threshold": 0.4, "eps": 0.1, "min_cluster_height": None}),
    ],
)
def test_digits_settings_come_from_the_python_layer(tmp_path, values, expected):
    python = f"python_param {{ layer: 'ClusterDetections' param_str: '{values}' }}"
    text = layer("Sigmoid", tops="c") + layer("TanH", "", "c", "b") + layer("Python", python, "c b", "list")
    graph = convert(tmp_path, SOURCE + text)
    settings = json.loads(graph.metadata_props[0].value)
    assert {key: settings.get(key) for key in expected} == expected
    assert settings["tensors"] == {"coverage": "c", "boxes": "b"}
    assert [output.name for output in graph.graph.output] == ["c", "b"]


def test_the_command_writes_onnx_and_spares_other_files(tmp_path):
    weights, _ = write_pair(tmp_path, SOURCE + CONV)

    def command(*options):
        arguments = [sys.executable, "-m", "gridsight", "convert", tmp_path / "net.prototxt", weights, *options]
        return subprocess.run(arguments, capture_output=True, text=True)

    assert command("-o", tmp_path / "net.onnx").returncode == 0
    np.testing.assert_array_equal(outputs(tmp_path / "net.onnx")["y"], outputs(weights)["y"])
    for refused, reason in ((command(), "exists"), (command("-o", weights), "would replace")):
        assert refused.returncode == 2
        assert reason in refused.stderr
