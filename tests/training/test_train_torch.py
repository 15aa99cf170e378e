"""The training tool on the CPU, from random weights."""

import sys

import pytest

from gridsight import Detector
from tests.stubs import write_model
from tests.training.conftest import BOX

torch = pytest.importorskip("torch", reason="needs PyTorch")
safetensors = pytest.importorskip("safetensors.torch", reason="needs safetensors")

from tools.training import train  # noqa: E402
from tools.training.augment import CROP, Augmenter, Batch  # noqa: E402
from tools.training.dataset import read_dataset  # noqa: E402
from tools.training.loss import detection_loss  # noqa: E402
from tools.training.network import DetectNet  # noqa: E402

pytestmark = pytest.mark.skipif(sys.version_info < (3, 9), reason="training needs Python 3.9 or later")


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    """PyTorch's threads spin, which is many times slower where other tests have the cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def test_boxes_follow_their_objects_through_mosaics(folder, monkeypatch):
    monkeypatch.setattr("tools.training.augment.with_signs", lambda pixels, *_: pixels)
    for step in ("_recolour", "_degrade"):
        monkeypatch.setattr(Augmenter, step, lambda _, pixels: pixels)
    batch = Augmenter(read_dataset(folder).training[:2], torch.device("cpu")).batch(6, mosaic_share=0.5)
    assert batch.wanted.sum() >= 6
    for pixels, boxes, wanted, ignored in zip(batch.pixels, batch.boxes, batch.wanted, batch.ignored):
        red, boxed = pixels[0] > 0.5, torch.zeros(CROP, CROP, dtype=torch.bool)
        for x1, y1, x2, y2 in boxes[wanted | ignored].round().int().tolist():
            boxed[y1:y2, x1:x2] = True
        assert (red ^ boxed).sum() <= 0.15 * red.sum()  # a tilt moves the corners


def test_the_loss_teaches_gridsights_box_coding_and_leaves_unlabelled_classes_alone(folder):
    logits, values = torch.full((1, 3, 30, 40), -1.0), torch.full((1, 12, 30, 40), 0.7)
    labelled = torch.tensor([True, True, False])[None, :, None].expand(1, 3, 1200)
    one = torch.tensor([[True]])
    batch = Batch(None, torch.tensor([[BOX]]).float(), torch.tensor([[1]]), one, ~one, labelled)
    optimizer = torch.optim.Adam([logits.requires_grad_(), values.requires_grad_()])
    for rate in torch.linspace(0.3, 0, 80).tolist():
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        detection_loss(logits, values, batch).sum().backward()
        optimizer.step()
    assert (logits[0, 0] < -1).all() and (logits[0, 2] == -1).all()

    model = write_model(folder / "model.onnx", logits[0].detach().sigmoid().numpy(), values[0].detach().numpy())
    with Detector(model, backend="cpu", clustering="nms", threshold=0.5) as detector:
        found = detector(folder / "images/0.png")
    assert found.class_id.tolist() == [1]
    assert found.boxes[0] == pytest.approx(BOX, abs=3)


def test_two_steps_give_a_model_that_gridsight_runs_and_no_run_is_overwritten(folder, monkeypatch, capsys):
    backbone, run = folder / "backbone.safetensors", folder / "run"
    first = DetectNet(1).backbone.state_dict()
    safetensors.save_file(first, backbone)
    words = [folder, run, "--device", "cpu", "--backbone", backbone, "--batch", 1, "--seconds", 0.001]
    monkeypatch.setattr(sys, "argv", ["train", *map(str, words)])
    train.main()  # it exits if the ONNX file does not give PyTorch's outputs

    name = "layer1.0.conv1.weight"
    assert not safetensors.load_file(run / "checkpoint.safetensors")[f"backbone.{name}"].equal(first[name].half())
    with Detector(run / "model.onnx", backend="cpu") as detector:
        assert detector.labels == ("parcel",)
        assert len(detector(folder / "images/0.png")) == 0
    with pytest.raises(SystemExit):
        train.main()
    assert "choose another output folder" in capsys.readouterr().err
