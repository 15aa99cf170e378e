import json
from pathlib import Path

import yaml

from tests import stubs

CONFIG = """
[property]
onnx-file=net.onnx
num-detected-classes=1
net-scale-factor=0.5
[class-attrs-all]
pre-cluster-threshold=0.7
"""


def test_an_onnx_file_is_described_without_its_backend(gridsight):
    stubs.write_one_box_model("net.onnx", classes=2)
    shown = yaml.safe_load(gridsight("inspect", "net.onnx", "--backend", "tensorrt", "--labels", "a,b").out)
    assert (shown["width"], shown["height"], shown["stride"], shown["labels"]) == (640, 480, 16, ["a", "b"])
    assert shown["tensors"]["boxes"] == {"name": stubs.TAO_NAMES[2], "shape": [-1, 8, 30, 40], "dtype": "float32"}


def test_another_network_has_its_tensors_listed(gridsight):
    stubs.write_one_box_model("net.onnx", names=("x", "y", "z"))
    done = gridsight("inspect", "net.onnx", "--json")
    assert [tensor["name"] for tensor in json.loads(done.out)["tensors"]] == ["x", "y", "z"]
    assert done.code == 1 and "tensors.coverage" in done.err


def test_a_config_is_shown_with_or_without_its_model(gridsight):
    Path("nvinfer.txt").write_text(CONFIG)
    done = gridsight("inspect", "nvinfer.txt", "--json")
    shown = json.loads(done.out)
    assert (done.code, shown["understood"]["scale"], shown["understood"]["threshold"]) == (0, 0.5, 0.7)
    assert "net.onnx" in shown["model_not_read"]
    stubs.write_one_box_model("net.onnx")
    assert json.loads(gridsight("inspect", "nvinfer.txt", "--json").out)["settings"]["scale"] == 0.5


def test_a_configs_warnings_are_given_once(gridsight):
    stubs.write_one_box_model("net.onnx")
    Path("nvinfer.txt").write_text(CONFIG.replace("[class", "intervall=2\nlabelfile-path=absent.txt\n[class"))
    done = gridsight("inspect", "nvinfer.txt")
    assert (done.code, done.err.count("'intervall' is skipped"), done.err.count("absent.txt")) == (0, 1, 1)


def test_a_missing_file_is_named(gridsight):
    done = gridsight("inspect", "absent.onnx")
    assert (done.code, done.out) == (1, "") and "absent.onnx" in done.err
