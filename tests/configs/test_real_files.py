import re

import pytest

from gridsight import Detector
from gridsight.core.errors import SettingsError
from gridsight.settings.configs import is_model_config, read_model_config
from gridsight.settings.labels import read_labels
from tests.truth import count, plates

SAVED_AS = {
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "bom": lambda text: b"\xef\xbb\xbf" + text,
    "blank lines": lambda text: b"\n" + text.replace(b"\n", b"\n\n  \n"),
    "respaced": lambda text: re.sub(rb"(?m)^([\w-]+)=(.*)$", rb"\t \1 = \2 ", text).replace(b": ", b":   "),
}


def variants(path, folder):
    """The file as it is, then as people save it, all under one name."""
    text, copy = path.read_bytes().replace(b"\r\n", b"\n"), folder / path.name
    for change in (bytes, *SAVED_AS.values()):
        copy.write_bytes(change(text))
        yield copy


def test_every_real_config_loads_however_it_was_saved(data, tmp_path):
    paths = [*data.glob("configs/nvinfer/*"), *data.glob("configs/tao_specs/*")]
    assert len(paths) >= 17
    for path in paths:
        assert is_model_config(path), path
        clean, *others = map(read_model_config, variants(path, tmp_path))
        assert others == [clean] * len(SAVED_AS), path


@pytest.mark.parametrize(("name", "reason"), [("yolov8", "custom parser"), ("lprnet_classifier", "is a classifier")])
def test_configs_of_other_networks_get_the_reason(data, tmp_path, name, reason):
    for path in variants(data / f"configs/refuse/{name}_nvinfer.txt", tmp_path):
        with pytest.raises(SettingsError, match=reason):
            read_model_config(path)


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("peoplenet_lines", ["Person", "Bag", "Face"]),
        ("peoplenet_transformer_crlf", ["BG", "Person", "Face", "Bag"]),
        ("trafficnet_trailing_blanks", ["car", "road-sign", "person", "two-wheeler"]),
        ("masknet_name_with_space", ["mask", "no mask"]),
        ("mask_semicolons_no_newline", ["MASK", "NO_MASK"]),
        ("vehicletypenet_semicolons", ["coupe", "largevehicle", "sedan", "suv", "truck", "van"]),
    ],
)
def test_label_files(data, tmp_path, name, labels):
    for path in variants(data / f"configs/labels/{name}.txt", tmp_path):
        assert read_labels(path) == labels


def test_lpdnet_finds_plates_with_a_config_from_another_machine(data, lpdnet):
    truth = dict(list(plates(data).items())[::8])
    with Detector(lpdnet, config=lpdnet.with_name("sgie_lpd_DetectNet2_us.txt"), backend="cpu") as detector:
        found, extra = sum(count(r.boxes, boxes) for r, boxes in zip(detector(list(truth)), truth.values()))
        assert detector.labels == ("lpd",)
    assert found >= len(truth) / 2
    assert extra <= 2
