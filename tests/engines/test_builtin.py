"""The model that ships in the package, with no setting given."""

import os
from itertools import islice

import pytest

from gridsight import Detector, open_video
from gridsight.engines.model_file import read_onnx
from gridsight.settings.resolve import BUILT_IN_MODEL
from tests import truth


@pytest.fixture(scope="module")
def detector(backend):
    with Detector(backend=backend) as detector:
        yield detector


def test_it_is_a_small_detectnet_of_layers_that_a_dla_takes():
    assert BUILT_IN_MODEL.stat().st_size <= 8_000_000
    network = read_onnx(BUILT_IN_MODEL).graph
    assert {node.op_type for node in network.node} <= {"Conv", "ConvTranspose", "MaxPool", "Add", "Relu", "Sigmoid"}
    assert {output.name for output in network.output} == {"output_cov/Sigmoid", "output_bbox/BiasAdd"}


@pytest.mark.once
@pytest.mark.parametrize(
    ("photos", "label", "least", "most_extra"), [(truth.plates, "plate", 103, 18), (truth.people, "person", 48, 36)]
)
def test_accuracy(detector, data, photos, label, least, most_extra):
    assert detector.labels == ("person", "vehicle", "plate")
    paths, boxes = zip(*photos(data).items())
    class_id = detector.labels.index(label)
    found, extra = sum(
        truth.count(each.boxes[each.class_id == class_id], true) for each, true in zip(detector(paths), boxes)
    )
    print(f"{label}: {found} found, {extra} extra")
    assert found >= least
    assert extra <= most_extra


@pytest.mark.once
def test_people_and_no_plates_in_an_indoor_clip(detector, data):
    clip = data / "clips/one-by-one-person-detection.mp4"
    frames = {frame.index: frame for frame in open_video(clip) if frame.index % 155 == 154}
    # Model-labelled: one person is in view in each of these frames but 464.
    people = {index: detector(frames[index]).labels.count("person") for index in (154, 309, 464, 619, 774, 1084, 1239)}
    assert people == {index: int(index != 464) for index in people}

    step = 1 if detector.model.backend == "tensorrt" or os.environ.get("GRIDSIGHT_SOAK") else 40
    plates = [
        "plate" in future.result().detections.labels for future in detector.map(islice(open_video(clip), 0, None, step))
    ]
    print(f"a plate in {sum(plates)} of {len(plates)} frames")
    assert sum(plates) < 0.01 * len(plates)
