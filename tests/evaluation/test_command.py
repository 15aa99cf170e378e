import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from gridsight import Detector
from gridsight.cli.eval import eval as eval_command
from gridsight.core.errors import InputError, SettingsError
from gridsight.engines.model import Model
from gridsight.media.datasets import read_dataset
from gridsight.media.draw import PALETTE
from gridsight.pipeline.evaluation.exam import Exam
from gridsight.pipeline.evaluation.tune import tune
from tests.evaluation.oracle import coco_aps, coco_document
from tests.stubs import write_red_model
from tests.truth import people, plates

TILES = ("--model", "red.onnx", "--labels", "<tile>", "--backend", "cpu", "--filter", "nearest")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = typer.Typer()
    app.command()(eval_command)
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def report():
    return json.loads(Path("evaluation/report.json").read_text())


def write_tiles(count):
    """Each photo has a true tile of redness 0.6 and a decoy of 0.3."""
    write_red_model("red.onnx")
    Path("data").mkdir()
    for index in range(count):
        picture, x = np.zeros((480, 640, 3), np.uint8), 64 * (index % 9)
        picture[64:128, x : x + 64, 2], picture[256:320, x : x + 64, 2] = 153, 77
        cv2.imwrite(f"data/{index:02}.png", picture)
        Path(f"data/{index:02}.txt").write_text(f"<Tile> 0 0 0 {x} 64 {x + 64} 128 0 0 0 0 0 0 0\n")


def test_the_table_the_plot_and_the_worst_photo(run):
    write_tiles(3)
    with Path("data/01.txt").open("a") as file:
        file.write("<Tile> 0 0 0 400 300 500 400 0 0 0 0 0 0 0\n")
    row = run("data", *TILES).splitlines()[2]
    assert row.split() == ["<tile>", "3", "3", "1", "0.500", "0.750", "0.600", "0.752", "0.752"]
    assert "<tile>" in ElementTree.parse("evaluation/precision-recall.svg").getroot().itertext()
    assert report()["worst"][0] == {"photo": "data/01.png", "drawing": "worst-001.jpg", "missed": 1, "extra": 1}
    drawn = cv2.imread("evaluation/worst-001.jpg").astype(int)
    for (row, column), color in [((128, 96), 0), ((400, 450), 1), ((320, 96), 7)]:
        assert np.abs(drawn[row, column] - PALETTE[color]).max() < 70

    assert json.loads(run("data", *TILES, "--threshold", 0.5, "--json")) == report()
    assert [path.name for path in Path("evaluation").glob("*.jpg")] == ["worst-001.jpg"]


def test_a_bad_photo_fails_alone(run):
    write_tiles(3)
    Path("data/01.png").write_bytes(b"not a photo")
    with pytest.raises(InputError, match="1 of 3 photos"):
        run("data", *TILES)
    assert (report()["photos"], list(report()["failed"])) == (2, ["data/01.png"])


def test_labels_for_another_size_are_not_scored(run):
    write_tiles(2)
    document = coco_document([(f"0{n}.png", [(0, (0, 64, 64, 128), 0)]) for n in range(2)], ["<tile>"])
    document["images"][1].update(width=480, height=640)
    Path("data/coco.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match="1 of 2 photos"):
        run("data", *TILES)
    assert "(480, 640)" in next(iter(report()["failed"].values()))


def test_labels_that_differ_need_an_alias(run):
    write_tiles(1)
    with pytest.raises(SettingsError, match="the data has <Tile>; the model has square"):
        run("data", *TILES, "--labels", "square")
    with pytest.raises(SettingsError, match="--alias takes"):
        run("data", *TILES, "--alias", "<tile>=typo")
    run("data", *TILES, "--labels", "square", "--alias", "<tile>=square")
    assert report()["classes"]["square"]["recall"] == 1


def test_tuning_runs_the_network_once_and_its_file_gives_its_result(run, monkeypatch):
    write_tiles(12)
    pictures, infer = [], Model.infer
    monkeypatch.setattr(Model, "infer", lambda model, batch: pictures.append(len(batch)) or infer(model, batch))
    run("data", *TILES, "--tune", "settings/tuned.yaml")
    tuning = report()["tuning"]
    assert (sum(pictures), tuning["photos"], report()["photos"]) == (12, 8, 4)
    assert (tuning["before"]["classes"]["<tile>"]["precision"], report()["classes"]["<tile>"]["f1"]) == (0.5, 1)
    assert 0.4 < tuning["rules"]["<tile>"]["threshold"] < 0.5

    run("data", "--config", "settings/tuned.yaml")
    assert (report()["photos"], report()["classes"]["<tile>"]["f1"]) == (12, 1)
    with pytest.raises(SettingsError, match="exists"):
        run("data", *TILES, "--tune", "settings/tuned.yaml")


def test_photos_left_out_have_no_say_in_the_tuning(run):
    write_tiles(12)
    run("data", *TILES, "--tune", "first.yaml")
    # At this IoU no box is right, which lists every photo that is reported on.
    for path in Path("data").glob("*.txt"):
        path.write_text(path.read_text().replace(" 128 ", " 127 "))
    run("data", *TILES, "--tune", "none.yaml", "--iou", 1)
    left_out = [Path(entry["photo"]).with_suffix(".txt") for entry in report()["worst"]]
    assert len(left_out) == 4
    for path in left_out:
        path.write_text("")
    run("data", *TILES, "--tune", "second.yaml")
    assert report()["classes"]["<tile>"]["right"] == 0
    assert Path("second.yaml").read_text() == Path("first.yaml").read_text()


@pytest.mark.parametrize("options", [{}, {"tiles": True, "filter": "nearest"}], ids=["reduced", "tiles"])
def test_tuning_sees_a_large_jpeg_as_serving_does(tmp_path, options):
    picture = np.zeros((1920, 2560, 3), np.uint8)
    picture[250:520, 250:520, 2] = np.random.default_rng(0).integers(150, 256, (270, 270))
    for index in range(10):
        cv2.imwrite(str(tmp_path / f"{index}.jpg"), picture)
        (tmp_path / f"{index}.txt").write_text("class0 0 0 0 256 256 512 512 0 0 0 0 0 0 0")
    with Detector(write_red_model(tmp_path / "red.onnx"), backend="cpu", **options) as detector:
        answer = tune(detector, Exam.of(read_dataset(tmp_path, None), detector.labels, {}), 0.5).before[0]
        served = detector(answer.path)
    assert len(served)
    assert answer.found.boxes.tolist() == served.boxes.tolist()
    assert answer.found.confidence.tolist() == served.confidence.tolist()


def test_a_cascades_second_model_is_not_tuned(run):
    write_tiles(10)
    with pytest.raises(SettingsError, match="second model"):
        run("data", *TILES, "--cascade", "red.onnx", "--alias", "<tile>=class0", "--tune", "tuned.yaml")


def test_too_few_photos_are_not_tuned_on(run):
    write_tiles(3)
    with pytest.raises(InputError, match="at least 10"):
        run("data", *TILES, "--tune", "tuned.yaml")


@pytest.mark.parametrize(
    ("model", "read", "label", "count"), [("lpdnet", plates, "lpd", 16), ("peoplenet", people, "Person", 3)]
)
def test_real_photos_score_as_in_pycocotools(run, request, data, backend, model, read, label, count):
    model = request.getfixturevalue(model)
    truth = list(read(data).items())[: count if backend == "cpu" else None]
    document = coco_document([(path.name, [(0, box, 0) for box in boxes]) for path, boxes in truth], [label])
    Path("truth.json").write_text(json.dumps(document))
    run("truth.json", "--images", truth[0][0].parent, "--model", model, "--backend", backend, "--worst", 1)
    with Detector(model, backend=backend) as detector:
        ((ap50, ap),) = coco_aps(document, detector([path for path, _ in truth]))
    # On a GPU, the two runs may batch differently, which moves FP16's last digits.
    assert (report()["ap50"], report()["ap"]) == pytest.approx((ap50, ap), abs=1e-9 if backend == "cpu" else 0.005)
    assert ap50 > 0.2


def test_tuning_on_real_photos_reports_what_serving_then_gives(run, data, lpdnet, backend):
    """Ten copies of one photo, so that the part left out scores as the whole does."""
    photo, (box,) = next(iter(plates(data).items()))
    for index in range(10):
        shutil.copy(photo, f"{index}.jpg")
        Path(f"{index}.txt").write_text(f"lpd 0 0 0 {' '.join(map(str, box))} 0 0 0 0 0 0 0")
    run(".", "--model", lpdnet, "--backend", backend, "--threshold", 1, "--worst", 0, "--tune", "tuned.yaml")
    tuned = report()
    run(".", "--config", "tuned.yaml")
    assert tuned["tuning"]["before"]["classes"]["lpd"]["f1"] == 0
    assert tuned["classes"]["lpd"]["f1"] == report()["classes"]["lpd"]["f1"] == 1
