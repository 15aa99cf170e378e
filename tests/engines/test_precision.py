import cv2
import numpy as np
import onnx
import pytest

from gridsight import Detector
from gridsight.core.errors import SettingsError
from gridsight.engines.calibration import int8_ranges
from gridsight.engines.int8 import format_cache, quantized, read_cache
from gridsight.engines.lane import Recipe
from gridsight.engines.model_file import onnx_tensors, open_model
from gridsight.engines.trt.api import graph_in_fp16
from gridsight.settings.model import ModelSettings
from tests import truth
from tests.engines.test_detector import detect, red_tile
from tests.stubs import write_red_model


def ranges_for(path, calibration, **settings):
    model = open_model(ModelSettings(model=path, **settings))
    return int8_ranges(model.graph, calibration, Recipe.of(model, onnx_tensors(model.graph)))


def plates_found(data, model, every=1, **options):
    """(found, extra)"""
    photos, boxes = zip(*list(truth.plates(data).items())[::every])
    return sum(truth.count(found.boxes, true) for found, true in zip(detect(model, photos, **options), boxes))


@pytest.fixture
def lpdnet_cache(data):
    return data / "models/lpdnet/usa_cal_10.1.0.bin"


def test_calibration_cache_format(tmp_path):
    (tmp_path / "cache").write_bytes(
        b"\xef\xbb\xbfTRT-7000-EntropyCalibration2\r\n\r\ninput_1:0: 3C010A14\r\ndead: 0\r\nhuge: 7f000000\r\n"
    )
    assert read_cache(tmp_path / "cache") == ({"input_1:0": pytest.approx(1.000244)}, False)
    (tmp_path / "cache").write_bytes(format_cache({"a/b:0": 6.0}))
    assert read_cache(tmp_path / "cache") == ({"a/b:0": pytest.approx(6)}, True)
    for content, message in [(b"person\n", "TRT-"), (b"TRT-1\na: xyz", "'a: xyz'"), (b"\xff\x00", "as text")]:
        (tmp_path / "cache").write_bytes(content)
        with pytest.raises(SettingsError, match=message):
            read_cache(tmp_path / "cache")


def test_int8_needs_this_models_calibration(peoplenet, lpdnet, lpdnet_cache, tmp_path):
    with pytest.raises(SettingsError, match="needs a calibration"):
        ranges_for(lpdnet, None)
    with pytest.raises(SettingsError, match="another model"):
        ranges_for(peoplenet, lpdnet_cache)
    with pytest.raises(SettingsError, match="at least 10 photos"):
        ranges_for(lpdnet, tmp_path)
    (tmp_path / "uff.txt").write_text(lpdnet_cache.read_text().replace(":0: ", ": "))
    assert ranges_for(lpdnet, tmp_path / "uff.txt") == ranges_for(lpdnet, lpdnet_cache)


def test_no_sum_gets_a_smaller_range_than_the_relu_after_it(lpdnet, lpdnet_cache):
    cached, ranges = read_cache(lpdnet_cache).ranges, ranges_for(lpdnet, lpdnet_cache)
    assert cached["add_2/add:0"] < ranges["add_2/add:0"] == ranges["block_1b_relu/Relu:0"]
    assert "block_4a_relu/Relu:0" not in cached
    assert "add_7/add:0" in cached.keys() - ranges.keys()


def test_a_cache_of_peaks_gets_no_headroom(lpdnet, lpdnet_cache, tmp_path):
    name = "block_3a_relu/Relu:0"
    (tmp_path / "peaks").write_text(lpdnet_cache.read_text().replace("EntropyCalibration2", "MinMaxCalibration"))
    cached = read_cache(lpdnet_cache).ranges[name]
    assert ranges_for(lpdnet, tmp_path / "peaks")[name] == cached < ranges_for(lpdnet, lpdnet_cache)[name]


@pytest.mark.once
def test_an_entropy_cache_neither_loses_plates_nor_invents_them(data, lpdnet, lpdnet_cache, tmp_path):
    onnx.save(quantized(onnx.load(str(lpdnet)), ranges_for(lpdnet, lpdnet_cache)), str(tmp_path / "qdq.onnx"))
    more_found, more_extra = plates_found(data, tmp_path / "qdq.onnx") - plates_found(data, lpdnet)
    assert more_found >= -3 and more_extra <= 5


def test_photos_are_calibrated_through_the_serving_preprocess(tmp_path):
    model = write_red_model(tmp_path / "m.onnx")
    for level in range(10, 110, 10):
        cv2.imwrite(str(tmp_path / f"{level}.png"), np.full((20, 20, 3), (0, 0, level), np.uint8))
    assert ranges_for(model, tmp_path)["output_cov/Sigmoid:0"] == pytest.approx(100 / 255, rel=1e-4)
    assert ranges_for(model, tmp_path, scale=0.5)["output_cov/Sigmoid:0"] == pytest.approx(50, rel=1e-4)


def test_a_large_jpeg_is_calibrated_on_the_reduced_copy_that_serving_sees(tmp_path):
    model = write_red_model(tmp_path / "m.onnx")
    picture = np.zeros((1920, 2560, 3), np.uint8)
    picture[256:512, 256:512, 2] = np.random.default_rng(0).integers(150, 256, (256, 256))
    for index in range(10):
        cv2.imwrite(str(tmp_path / f"{index}.jpg"), picture)
    served = detect(model, tmp_path / "0.jpg", backend="cpu").confidence.max()
    assert ranges_for(model, tmp_path)["output_cov/Sigmoid:0"] == pytest.approx(served, rel=1e-6)


def test_a_cache_that_cannot_be_written_does_not_stop_calibration(tmp_path, monkeypatch, caplog):
    model = write_red_model(tmp_path / "m.onnx")
    for index in range(10):
        cv2.imwrite(str(tmp_path / f"{index}.png"), np.full((20, 20, 3), 77, np.uint8))
    ranges_for(model, tmp_path)
    cached = ranges_for(model, tmp_path)
    monkeypatch.setenv("GRIDSIGHT_CACHE_DIR", str(model))
    assert ranges_for(model, tmp_path) == cached
    assert "cannot keep the calibration" in caplog.text


def test_the_fp16_graph_for_strongly_typed_tensorrt(tmp_path):
    converted = graph_in_fp16(onnx.load(str(write_red_model(tmp_path / "m.onnx"))))
    onnx.checker.check_model(converted, full_check=True)
    assert {weight.data_type for weight in converted.graph.initializer} == {onnx.TensorProto.FLOAT16}
    onnx.save(converted, str(tmp_path / "half.onnx"))
    picture, box = red_tile(5)
    np.testing.assert_allclose(detect(tmp_path / "half.onnx", picture).boxes, box, atol=0.1)


def test_a_q_dq_model(data, lpdnet, tmp_path, backend):
    for photo in list(truth.plates(data))[3::6]:
        (tmp_path / photo.name).symlink_to(photo)
    graph = quantized(onnx.load(str(lpdnet)), ranges_for(lpdnet, tmp_path))
    onnx.checker.check_model(graph)
    assert sum(node.op_type == "Conv" and node.input[1].endswith("/dq") for node in graph.graph.node) == 23
    onnx.save(graph, str(tmp_path / "qdq.onnx"))
    found = plates_found(data, tmp_path / "qdq.onnx", every=6, backend=backend)[0]
    assert found >= plates_found(data, lpdnet, every=6)[0] - 1


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["cache", "photos"])
def test_int8_finds_nearly_all_that_fp32_does(data, lpdnet, lpdnet_cache, source):
    calibration = lpdnet_cache if source == "cache" else data / "images/openalpr_us"
    found = plates_found(data, lpdnet, backend="tensorrt", precision="int8", calibration=calibration)
    reference = plates_found(data, lpdnet, backend="cpu")
    print(f"plates found and extra, in INT8 from {source}: {found}; in FP32: {reference}")
    assert found[0] >= reference[0] - 3


@pytest.mark.gpu
def test_tensorrt_refuses_int8_without_the_right_calibration(peoplenet, lpdnet_cache):
    for calibration, message in [(None, "needs a calibration"), (lpdnet_cache, "another model")]:
        with pytest.raises(SettingsError, match=message):
            Detector(peoplenet, precision="int8", calibration=calibration)
