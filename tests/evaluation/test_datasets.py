import json

import pytest

from gridsight.core.errors import InputError
from gridsight.media.datasets import read_dataset
from tests.evaluation.oracle import coco_document

LINE = "car 0.00 0 -1.5 10 20.5 30 40 0 0 0 0 0 0 0"
CAR = ("car", (10, 20.5, 30, 40), False)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode())
    return folder


@pytest.mark.parametrize(("photos", "labels"), [("images", "labels"), ("image_2", "label_2"), (".", ".")])
@pytest.mark.parametrize("text", [LINE, f"\ufeff{LINE} 0.93\r\n\r\n", "  " + LINE.replace(" ", "\t ") + " \n"])
def test_kitti_layouts_and_spellings(tmp_path, photos, labels, text):
    files = {f"{photos}/a.1.JPG": "", f"{photos}/._a.1.JPG": "", f"{labels}/a.1.txt": text, "report.json": "{}"}
    dataset = read_dataset(write(tmp_path, {**files, f"{photos}/b.png": "", f"{labels}/b.txt": ""}))
    assert [(photo.path.name, photo.boxes) for photo in dataset.photos] == [("a.1.JPG", [CAR]), ("b.png", [])]


def test_kitti_labels_with_spaces_and_dontcare(tmp_path):
    text = LINE.replace("car", "no mask") + "\n" + LINE.replace("car", "DontCare")
    dataset = read_dataset(write(tmp_path, {"a.jpg": "", "a.txt": text}))
    assert dataset.labels == ["no mask"]
    assert dataset.photos[0].boxes == [("no mask", CAR[1], False), (None, CAR[1], True)]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.jpg": "", "a.txt": f"{LINE}\n0 0.5 0.5 0.1 0.1"}, r"a\.txt, line 2: a KITTI line"),
        ({"a.jpg": "", "a.txt": LINE.replace("20.5", "20,5")}, "line 1"),
        ({"a.jpg": "", "a.txt": LINE.replace("0.00", "0,00") + " 0.9"}, "line 1"),
        ({"a.jpg": "", "a.txt": LINE.replace("30", "3")}, "left, top, right, bottom"),
        ({"a.jpg": "", "a.txt": LINE.replace("30", "1e999")}, "left, top, right, bottom"),
        ({"a.jpg": ""}, "an empty one means no objects"),
        ({"a.jpg": "", "a.png": "", "a.txt": ""}, "share one label file"),
        ({"labels/a.txt": LINE}, "--images"),
        ({"a.json": '{"categories": []}', "b.json": '{"categories": []}'}, "several COCO files"),
        ({"a.json": '{"categories": ['}, "not a COCO file"),
        ({"a.json": json.dumps(coco_document([("a.jpg", [(1, CAR[1], 0)])], ["car"]))}, "no category 2"),
        ({"a.json": json.dumps(coco_document([("a.jpg", [])], ["car"]))}, "--images"),
    ],
)
def test_bad_data_is_refused_with_its_place(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause):
        read_dataset(write(tmp_path, files))


@pytest.mark.parametrize(
    ("name", "photo"),
    [("annotations/instances_val.json", "val/a.jpg"), ("labels.json", "data/a.jpg"), ("_coco.json", "a.jpg")],
)
def test_coco_layouts(tmp_path, name, photo):
    document = coco_document([("a.jpg", [(0, CAR[1], 0), (0, CAR[1], 1)])], ["car"])
    write(tmp_path, {name: "\ufeff" + json.dumps(document), photo: ""})
    for path in (tmp_path, tmp_path / name):
        assert read_dataset(path).photos == [(tmp_path / photo, [CAR, (*CAR[:2], True)], None)]
