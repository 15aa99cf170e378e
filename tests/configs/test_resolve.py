from pathlib import Path

import numpy as np
import pytest

from gridsight import Detector
from gridsight.core.errors import ModelError, SettingsError
from gridsight.settings.model import ModelSettings
from gridsight.settings.resolve import BUILT_IN_MODEL, resolve
from tests.stubs import grids, write_model

PICTURE = np.zeros((480, 640, 3), np.uint8)
FILES = "model-engine-file=old.engine\ntlt-encoded-model=old.etlt\nint8-calib-file=old.cache\nnetwork-mode=1"


@pytest.fixture
def resolved(nvinfer, tmp_path):
    def run(lines="", present=("model.onnx",), **user):
        for name in present:
            (tmp_path / name).touch()
        return resolve(ModelSettings(config=nvinfer(lines), **user))

    return run


def test_nothing_named_gives_the_built_in_model():
    assert resolve(ModelSettings()).model == str(BUILT_IN_MODEL)


@pytest.mark.parametrize(
    ("present", "chosen"),
    [(["model.onnx", "old.engine"], "model.onnx"), (["old.etlt", "old.engine"], "old.engine")],
)
def test_a_source_comes_before_an_engine(resolved, present, chosen):
    assert Path(resolved(FILES, present).model).name == chosen


def test_a_caffe_pair_is_kept_or_replaced_together(resolved):
    lines = "onnx-file=\nmodel-file=a.caffemodel\nproto-file=b.prototxt"
    assert resolved(lines, ["a.caffemodel"]).prototxt.name == "b.prototxt"
    assert resolved(lines, model="other.caffemodel").prototxt is None


def test_a_model_beside_a_config_replaces_its_engine_and_cache(resolved, caplog):
    own = resolved(FILES, ["old.engine", "old.cache", "model.onnx"])
    assert (own.precision, own.calibration.name) == ("int8", "old.cache")
    other = resolved(FILES, model="new.onnx")
    assert (other.model, other.calibration, other.precision) == ("new.onnx", None, "fp16")
    assert "no calibration file" in caplog.text
    assert resolved(FILES, model="new.onnx", precision="int8").precision == "int8"
    assert resolved(FILES, model="new.onnx", calibration="photos").precision == "int8"
    assert resolved(FILES, precision="fp32").calibration is None


def test_the_cpu_backend_sets_a_configs_dla_aside(resolved):
    assert resolved("enable-dla=1").device == ["dla0"]
    assert resolved("enable-dla=1", backend="cpu").device == ["gpu"]


def test_missing_and_closed_models_get_the_remedy(resolved):
    with pytest.raises(ModelError, match=r"model\.onnx, which is not there.*--model"):
        resolved(present=[])
    with pytest.raises(SettingsError, match="names no model"):
        resolved("onnx-file=")
    with pytest.raises(ModelError, match=r"old\.etlt is encrypted.*detectnet_v2 export.*tao-converter"):
        resolved(f"{FILES}\nonnx-file=")
    with pytest.raises(ModelError, match="is encrypted"):
        resolve(ModelSettings(model="a.ETLT"))
    with pytest.raises(ModelError, match="the names are peoplenet"):
        resolve(ModelSettings(model="peoplnet"))


@pytest.fixture
def write_four_objects(nvinfer, tmp_path):
    cells = [(0, 2, 0.9), (0, 12, 0.3), (1, 2, 0.25), (1, 12, 0.15)]
    votes = [
        (class_id, row, column, score, (10 + column, 16 * row, 90 + column, 16 * row + 60))
        for class_id, row, score in cells
        for column in (2, 3)
    ]
    write_model(tmp_path / "model.onnx", *grids(votes, classes=2))
    (tmp_path / "names.txt").write_text("Car\nBus\n")
    return lambda mode: nvinfer(f"labelfile-path=names.txt\n{mode}\n[class-attrs-0]\npre-cluster-threshold=0.4")


def test_one_call_can_go_under_a_configs_threshold(write_four_objects):
    with Detector(config=write_four_objects("cluster-mode=2"), backend="cpu") as detector:
        assert [len(detector(PICTURE, threshold)) for threshold in (None, 0.1)] == [2, 4]


@pytest.mark.parametrize("mode", ["cluster-mode=2", "cluster-mode=1\n[class-attrs-all]\neps=0.3\nminBoxes=2"])
@pytest.mark.parametrize(
    ("user", "expected"),
    [
        ({}, [0.9, 0.25]),
        ({"threshold": 0.1}, [0.9, 0.3, 0.25, 0.15]),
        ({"threshold": 0.28}, [0.9, 0.3]),
        ({"threshold": 0.1, "coverage_threshold": 0.2}, [0.9, 0.3, 0.25]),
        ({"classes": {"car": {"threshold": 0.1}}}, [0.9, 0.3, 0.25]),
        ({"classes": {1: {"threshold": 0.1}}}, [0.9, 0.25, 0.15]),
        ({"clustering": "dbscan"}, [0.9]),
    ],
)
def test_the_users_rules_beat_the_configs(write_four_objects, mode, user, expected):
    with Detector(config=write_four_objects(mode), backend="cpu", **user) as detector:
        assert detector(PICTURE).confidence.tolist() == pytest.approx(expected)
