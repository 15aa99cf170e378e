import threading

import numpy as np
import pytest

from gridsight import Detector
from gridsight.core.errors import SettingsError
from gridsight.core.frame import Frame
from gridsight.settings.loader import load_settings
from tests.stubs import grids, write_model, write_one_box_model
from tests.truth import count, plates

CARS = (0, 0, 320, 240), (320, 240, 640, 480)


@pytest.fixture(scope="module")
def street(tmp_path_factory):
    """Finds two cars, with confidence 0.9 and 0.6, and a person, in any 640x480 picture."""
    objects = [(0, 5, 0.9, CARS[0]), (0, 20, 0.6, CARS[1]), (1, 5, 0.8, (400, 0, 500, 200))]
    votes = [(kind, row, column, score, box) for kind, row, score, box in objects for column in range(6)]
    return write_model(tmp_path_factory.mktemp("street") / "street.onnx", *grids(votes, classes=2))


@pytest.fixture
def cascade(street, red_model, red_options):
    def open(crops=None, **options):
        second = {**red_options, "model": red_model, "crops": {"classes": ["car"], **(crops or {})}}
        return Detector(street, backend="cpu", labels=["car", "person"], cascade=second, **options)

    return open


def with_red(*corners):
    picture = np.zeros((480, 640, 3), np.uint8)
    for x, y in corners:
        picture[y : y + 32, x : x + 32, 2] = 255
    return picture


def test_each_find_names_its_parent_and_lies_in_the_whole_picture(cascade):
    with cascade() as detector:
        found = detector(with_red((64, 32), (352, 304), (420, 64)))
        assert detector.labels == ("car", "person", "red")
    records = found.to_dict()["detections"]
    pairs = [(each["box"], records[each["parent"]]["box"]) for each in records if each["label"] == "red"]
    np.testing.assert_allclose(sorted(pairs), [([64, 32, 96, 64], CARS[0]), ([352, 304, 384, 336], CARS[1])], atol=0.1)
    assert sum("parent" in each for each in records) == 2 and (np.diff(found.confidence) <= 0).all()
    # Filtering keeps the links that still hold.
    fewer = found[found.confidence > 0.7]
    assert sorted(fewer.parent[fewer.class_id == 2]) == [-1, fewer.labels.index("car")]


def test_a_parent_that_is_not_searched_is_hidden_whole(cascade):
    with cascade({"limit": 1}, redact=["red"]) as detector:
        found = detector(with_red((64, 32), (352, 304)))
    np.testing.assert_allclose(found.redacted, [[64, 32, 96, 64], CARS[1]], atol=0.1)


def test_small_parents_are_passed_over(cascade):
    with cascade({"min_width": 400}) as detector:
        assert detector(with_red((64, 32))).labels == ["car", "person", "car"]


def test_a_busy_second_model_drops_old_frames_and_closing_finishes_the_rest(cascade):
    frame = Frame.from_array(with_red((64, 32)))
    with cascade() as detector:
        second = detector.finder._second[1].model
        with second.lane(), second.lane():
            old, dropped = detector.finder.find(frame, slot="door"), threading.Event()
            old.add_done_callback(lambda _: dropped.set())
            while not dropped.wait(0.1):
                detector.finder.find(frame, slot="door")
        uploads = [detector.submit(frame) for _ in range(5)]
    assert old.cancelled() and all("red" in upload.result(0).detections.labels for upload in uploads)


def test_a_secondary_nvinfer_config_sets_one_up(tmp_path, street, caplog):
    write_one_box_model(tmp_path / "second.onnx")
    (tmp_path / "sgie.txt").write_text(
        "[property]\nonnx-file=second.onnx\nnum-detected-classes=1\ncluster-mode=2\n"
        "process-mode=2\noperate-on-class-ids=1\ninput-object-min-width=40\n"
    )
    for models in ("[{model: '%s'}, {config: sgie.txt}]", "[{model: '%s', cascade: sgie.txt}]"):
        (tmp_path / "settings.yaml").write_text("models: " + models % street)
        (settings,) = load_settings(tmp_path / "settings.yaml").models
        with Detector(settings, backend="cpu") as detector:
            found = detector(with_red())
        assert found.class_id[found.parent[found.class_id == 2]].tolist() == [1]
    assert "whole frames" not in caplog.text
    Detector(config=tmp_path / "sgie.txt", backend="cpu").close()
    assert "whole frames" in caplog.text


def test_wrong_settings_are_refused_and_leave_no_thread(cascade, street):
    before = threading.active_count()
    with pytest.raises(SettingsError, match=r"crops\.classes: the model has no class 'bus'"):
        cascade({"classes": ["bus"]})
    with pytest.raises(SettingsError, match="'redact' is a key of the first model"):
        Detector(street, cascade={"redact": ["plate"]})
    assert threading.active_count() <= before


def test_faces_are_found_in_crops_of_real_people(data, peoplenet, backend):
    only = {"model": peoplenet, "threshold": 0.4}
    first = {**only, "classes": {"bag": {"enabled": False}, "face": {"enabled": False}}}
    second = {
        **only,
        "threshold": 0.2,
        "resize": "letterbox",
        "classes": {"bag": {"enabled": False}, "person": {"enabled": False}},
    }
    with Detector(backend=backend, **first, cascade=second) as detector:
        found = detector(data / "images/people/000000252219.jpg")
    faces = found.parent >= 0
    assert (~faces).sum() == 3 and len(set(found.parent[faces])) >= 2
    for (left, top, right, bottom), person in zip(found.boxes[faces], found.boxes[found.parent[faces]]):
        assert person[0] - 1 <= left < right <= person[2] + 1 and person[1] - 1 <= top < bottom < person[1::2].mean()


def test_plates_are_found_in_crops_of_real_cars_with_nvidias_config(data, lpdnet):
    truth = dict(list(plates(data).items())[::14])
    second = {"model": lpdnet, "config": lpdnet.with_name("sgie_lpd_DetectNet2_us.txt"), "labels": ["lpd"]}
    with Detector(backend="cpu", cascade={**second, "crops": {"classes": ["vehicle"]}}) as detector:
        results = detector(list(truth))
    found = sum(count(each.boxes[each.parent >= 0], boxes)[0] for each, boxes in zip(results, truth.values()))
    assert found >= 0.7 * len(truth)
    assert {each.labels[row] for each in results for row in each.parent if row >= 0} == {"vehicle"}
