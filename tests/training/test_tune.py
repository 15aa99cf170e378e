import onnx

from gridsight import Detector
from tests.stubs import grids, write_model
from tests.training.conftest import BOX, SIZE
from tools.training.dataset import read_dataset
from tools.training.onnx_file import set_settings
from tools.training.tune import tune


def test_the_tuned_file_keeps_the_true_box_and_drops_the_weaker_false_one(folder):
    votes = [(0, 10, column, 0.9, BOX) for column in range(12, 18)]
    votes += [(0, 25, column, 0.5, (0, 380, 90, 440)) for column in range(6)]
    path = write_model(folder / "model.onnx", *grids(votes))
    model = onnx.load(str(path))
    set_settings(model, {"labels": ["parcel"]})
    onnx.save(model, str(path))
    (folder / "tuned.onnx").write_bytes(tune(path, read_dataset(folder), [SIZE], ["stretch"], 0.8))

    with Detector(path, backend="cpu") as before, Detector(folder / "tuned.onnx", backend="cpu") as after:
        assert len(before(folder / "images/0.png")) == 2
        found = after(folder / "images/0.png")
    assert (found.boxes.round().tolist(), list(found.labels)) == ([list(BOX)], ["parcel"])
