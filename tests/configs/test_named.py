import logging
from pathlib import Path

import numpy as np
import onnx
import pytest

from gridsight import Detector
from gridsight.core.errors import ModelError
from gridsight.engines.model_file import open_model
from gridsight.settings.model import ModelSettings
from gridsight.settings.resolve import resolve
from tests.stubs import write_one_box_model

ONNX, CACHE = "resnet34_peoplenet_int8.onnx", "resnet34_peoplenet_int8.txt"


@pytest.fixture
def stocked(mirror, tmp_path):
    mirror.files[ONNX] = write_one_box_model(tmp_path / "stub.onnx", classes=3).read_bytes()
    mirror.files[CACHE] = b"TRT-8502-EntropyCalibration2\ninput_1:0: 3c010a14\n"
    return mirror


def cached(mirror):
    return sorted(path.name for path in mirror.cache.rglob("*") if path.is_file())


def test_a_name_is_downloaded_once_and_comes_with_its_settings(stocked, caplog):
    caplog.set_level(logging.INFO, "gridsight")
    for name in ("peoplenet", "PeopleNet"):
        with Detector(name, backend="cpu") as detector:
            assert detector(np.zeros((480, 640, 3), np.uint8)).labels == ["person"]
            assert detector.model.name == "peoplenet"
            assert [rules.threshold for rules in detector.model.recipe.rules] == [0.4, 0.2, 0.2]
    folder = "/v2/models/org/nvidia/team/tao/peoplenet/pruned_quantized_decrypted_v2.3.4"
    assert stocked.requests == [f"{folder}/files?redirect=true&path={ONNX}", f"/blob?name={ONNX}"]
    assert cached(stocked) == [ONNX]
    assert "licence" in caplog.text
    assert "100%" in caplog.text


def test_a_config_lies_between_the_user_and_the_named_model(stocked, nvinfer):
    config = nvinfer("network-mode=1\nint8-calib-file=old.cache\nlabelfile-path=gone.txt\ncluster-mode=2")
    settings = resolve(ModelSettings(model="peoplenet", config=config, nms_iou=0.7))
    assert (settings.precision, settings.calibration.name) == ("int8", CACHE)
    assert settings.labels == ["person", "bag", "face"]
    rules = settings.rules(settings.labels)
    assert [(r.threshold, r.nms_iou, r.enabled) for r in rules] == [(0.2, 0.7, True)] * 2 + [(0.2, 0.7, False)]


@pytest.mark.parametrize("states_length", [True, False])
def test_a_broken_download_leaves_nothing_and_is_tried_again(stocked, states_length):
    stocked.states_length, stocked.cut_at = states_length, len(stocked.files[ONNX]) // 2
    with pytest.raises(ModelError, match="cannot download"):
        resolve(ModelSettings(model="peoplenet"))
    assert cached(stocked) == []
    stocked.cut_at = None
    assert Path(resolve(ModelSettings(model="peoplenet")).model).read_bytes() == stocked.files[ONNX]


@pytest.mark.parametrize("damage", [b"", bytes(4096)], ids=["empty", "zeros"])
def test_a_damaged_download_is_fetched_again(stocked, damage):
    path = Path(resolve(ModelSettings(model="peoplenet")).model)
    path.write_bytes(damage)
    assert open_model(ModelSettings(model="peoplenet")).graph.graph.output
    assert path.read_bytes() == stocked.files[ONNX]


def test_a_cached_model_is_parsed_once(stocked, monkeypatch):
    resolve(ModelSettings(model="peoplenet"))
    parsed, parse = [], onnx.ModelProto.ParseFromString
    monkeypatch.setattr(onnx.ModelProto, "ParseFromString", lambda *given: parsed.append(1) or parse(*given))
    open_model(ModelSettings(model="peoplenet"))
    assert len(parsed) == 1


def test_a_calibration_that_was_saved_on_windows_is_not_fetched_again(stocked):
    path = resolve(ModelSettings(model="peoplenet", precision="int8")).calibration
    path.write_bytes(b"\xef\xbb\xbf\r\n" + stocked.files.pop(CACHE).replace(b"\n", b"\r\n"))
    assert resolve(ModelSettings(model="peoplenet", precision="int8")).calibration == path


def test_a_login_page_is_not_kept(mirror):
    mirror.files[ONNX] = b"<html>Please sign in</html>"
    with pytest.raises(ModelError, match="<html>"):
        resolve(ModelSettings(model="peoplenet"))
    assert cached(mirror) == []


def test_a_known_checksum_is_enforced(stocked, lpdnet):
    stocked.files[lpdnet.name] = stocked.files[ONNX]
    with pytest.raises(ModelError, match="SHA-256"):
        resolve(ModelSettings(model="lpdnet"))
    stocked.files = {path.name: path.read_bytes() for path in lpdnet.parent.iterdir()}
    assert resolve(ModelSettings(model="lpdnet", precision="int8")).calibration.name == "usa_cal_10.1.0.bin"


@pytest.mark.parametrize("name", ["peoplenet", "trafficcamnet", "dashcamnet", "lpdnet"])
def test_a_failed_download_says_which_file_to_put_where(mirror, monkeypatch, name):
    monkeypatch.setenv("GRIDSIGHT_NGC_URL", mirror.url.replace("//", "//me:secret@"))
    with pytest.raises(ModelError, match=f"from {mirror.url}/v2/") as failure:
        resolve(ModelSettings(model=name))
    assert "secret" not in str(failure.value)
    place = Path(str(failure.value).rpartition("save it here as ")[2])
    assert mirror.cache in place.parents
    place.parent.mkdir(parents=True)
    write_one_box_model(place)
    assert resolve(ModelSettings(model=name)).model == str(place)
