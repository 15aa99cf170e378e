import json

import pytest

from tests.training.conftest import BOX
from tools.training.dataset import DataError, read_dataset


def edit(folder, change):
    coco = json.loads((folder / "annotations.json").read_text())
    change(coco)
    (folder / "annotations.json").write_text(json.dumps(coco, indent=1).replace("\n", "\r\n"), "utf-8-sig")


def test_a_photo_is_background_only_for_the_classes_that_it_is_labelled_for(folder):
    def change(coco):
        coco["categories"] += [{"id": 9, "name": "stamp"}, {"id": 1, "name": "person"}]
        coco["images"][0]["labelled"] = coco["images"][1]["labelled"] = ["Parcel"]
        del coco["annotations"][1]

    edit(folder, change)
    dataset = read_dataset(folder, [("stamp", "parcel")])
    examples = {example.path.stem: example for example in dataset.training + dataset.held_out}
    assert dataset.labels == ["person", "parcel", "stamp"]
    assert len(examples) == len(dataset.training) + len(dataset.held_out) == 16
    assert (examples["0"].boxes.tolist(), examples["0"].class_id.tolist()) == ([list(BOX)], [1])
    assert [examples[name].labelled.tolist() for name in "012"] == [[0, 1, 0], [0, 1, 1], [1, 1, 1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda coco: coco["images"][0].update(file_name="gone.png"), "gone.png is annotated, but missing"),
        (lambda coco: coco["images"][0].update(labelled=["typo"]), "typo"),
        (lambda coco: coco["annotations"][0].update(bbox=[9, 9, -1, 5]), "a bbox of 0.png"),
        (lambda coco: coco["annotations"].clear(), "too few photos"),
    ],
)
def test_faults_are_named(folder, change, message):
    edit(folder, change)
    with pytest.raises(DataError, match=message):
        read_dataset(folder)
