"""build, profile and bench."""

import json
import subprocess
import sys

import cv2
import pytest

from tests.engines.test_detector import detect, red_tile
from tests.stubs import write_one_box_model, write_red_model


def gridsight(*arguments):
    return subprocess.run([sys.executable, "-m", "gridsight", *map(str, arguments)], capture_output=True, text=True)


def report_of(*arguments):
    process = gridsight(*arguments, "--json")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.fixture
def model(tmp_path):
    return write_red_model(tmp_path / "red.onnx")


def test_the_cpu_backend_sends_no_telemetry(model, tmp_path):
    """ONNX Runtime's telemetry shows by the id and the queue that it keeps in the home folder."""
    home = tmp_path / "home"
    home.mkdir()
    program = "import sys, gridsight; gridsight.Detector(sys.argv[1], backend='cpu').close()"
    subprocess.run([sys.executable, "-c", program, model], env={"HOME": str(home)}, check=True)
    assert not list(home.iterdir())


@pytest.mark.parametrize(("words", "loaded"), [("-q serve --help", False), ("--help serve", True)])
def test_a_command_imports_no_other(words, loaded):
    program = (
        "import atexit, sys, gridsight.cli; atexit.register(lambda: print('gridsight.cli.detect' in sys.modules));"
        "gridsight.cli.main()"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, *words.split()], text=True)
    assert printed.split()[-1] == str(loaded)


def test_profile(model, backend):
    report = report_of("profile", "--model", model, "--backend", backend, "--runs", 3)
    assert list(report["stages_ms"]) == [
        "decode",
        *["upload"] * (backend != "cpu"),
        "preprocess",
        "network",
        "cluster",
        "boxes",
        "json",
    ]
    assert min(report["stages_ms"].values()) > 0
    layers = list(report["layers_ms"].values())
    assert len(layers) >= 2
    assert layers == sorted(layers, reverse=True)
    assert layers[0] > 0


def test_bench(model, backend, tmp_path):
    cv2.imwrite(str(tmp_path / "a.jpg"), red_tile(3)[0])
    report = report_of("bench", tmp_path, "--model", model, "--backend", backend, "--seconds", 0.1)
    assert (report["backend"], report["size"]) == (backend, "640x480")
    for row in (report["photos"], report["decoded_frames"]):
        assert row["per_second"] > 0
        assert 0 < row["p50_ms"] <= row["p99_ms"]


def test_build_without_a_gpu(model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    process = gridsight("build", "--model", model)
    assert process.returncode == 1
    assert "needs an NVIDIA GPU" in process.stderr


def test_build_looks_at_its_photos_before_minutes_of_building(model, tmp_path):
    assert "holds no photos" in gridsight("build", "--model", model, "--photos", tmp_path).stderr


@pytest.mark.once
@pytest.mark.parametrize(
    ("models", "options", "cause"),
    [
        ("{model: red.onnx}, {model: gone.onnx}", [], "gone.onnx"),
        ("{model: red.onnx}, {model: red.onnx, name: other}", ["-o", "a.engine"], "the engine of one model"),
        ("{model: old.engine}, {model: red.onnx}", [], "needs an NVIDIA GPU"),
        ("{model: old.engine, cascade: {model: red.onnx}}", [], "needs an NVIDIA GPU"),
        ("{model: old.engine}, {model: red.onnx, backend: cpu}", [], "red.onnx has the cpu backend"),
    ],
)
def test_build_looks_at_every_model_of_a_file(model, tmp_path, monkeypatch, models, options, cause):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "old.engine").write_bytes(b"ftrt")
    (tmp_path / "all.yaml").write_text(f"models: [{models}]")
    assert cause in gridsight("build", "--config", tmp_path / "all.yaml", *options).stderr


@pytest.mark.gpu
def test_build_covers_every_model_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("GRIDSIGHT_CACHE_DIR", str(tmp_path / "cache"))
    for name, writer in (("a", write_red_model), ("b", write_red_model), ("c", write_one_box_model)):
        writer(tmp_path / f"{name}.onnx")
    (tmp_path / "all.yaml").write_text("models: [{model: a.onnx}, {model: b.onnx, backend: cpu}, {model: c.onnx}]")
    report = report_of("build", "--config", tmp_path / "all.yaml")
    assert [each["model"] for each in report["models"]] == ["a.onnx", "c.onnx"]
    assert sorted(path.name[0] for path in (tmp_path / "cache/engines").glob("*.engine")) == ["a", "c"]


@pytest.mark.gpu
def test_build_saves_an_engine_and_compares_it_with_fp32(model, tmp_path):
    for index in range(10):
        cv2.imwrite(str(tmp_path / f"{index}.png"), red_tile(index)[0])
    engine = tmp_path / "red.engine"
    report = report_of("build", "--model", model, "--precision", "int8", "--calibration", tmp_path, "-o", engine)
    assert report["agreement_with_fp32"] == {"photos": 10, "fp32_boxes": 10, "found_too": 10, "extra": 0}
    assert report["engines"][0]["bytes"] == engine.stat().st_size
    assert report["engines"][0]["layers"] > 0
    assert len(detect(engine, red_tile(4)[0], backend="auto")) == 1
