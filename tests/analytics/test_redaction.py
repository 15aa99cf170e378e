import cv2
import numpy as np
import pytest

from gridsight import Detector
from gridsight.analytics.events import Sighting
from gridsight.analytics.redaction import Afterglow
from gridsight.core.errors import SettingsError
from gridsight.core.frame import Frame
from gridsight.media.draw import draw
from tests.analytics.scenes import detections
from tests.stubs import write_one_box_model

STRIPES = np.zeros((480, 640, 3), np.uint8)
STRIPES[:, np.arange(640) % 16 < 8] = 255


def contrast(picture, scale=1):
    """Inside the box of the stub model."""
    return np.ptp(cv2.resize(picture, None, fx=scale, fy=scale)[250, 110:190, 1])


@pytest.mark.parametrize("threshold", [None, 0.5, 1])
def test_no_threshold_or_filter_uncovers_what_is_redacted(tmp_path, threshold):
    model, frame = write_one_box_model(tmp_path / "stub.onnx"), Frame.from_array(STRIPES)
    with Detector(model, backend="cpu", labels=["face"], redact="FACE") as detector:
        found = detector(frame, threshold)
    assert len(found) == (threshold != 1)
    assert contrast(draw(frame, found)) < 40 and contrast(draw(frame, found[:0], 320), 2) < 40
    assert contrast(STRIPES) == 255 and (draw(frame, found)[:, 300:] == STRIPES[:, 300:]).all()


def test_an_events_snapshot_hides_the_other_objects_too():
    found = detections([[400, 100, 500, 400], [100, 100, 200, 400]], classes=[0, 1], size=(640, 480))
    sighting = Sighting(Frame.from_array(STRIPES), found.updated(redacted=found.boxes[1:]), 0)
    assert len(sighting.subject) == 1 and contrast(draw(sighting.frame, sighting.subject)) < 40


def test_a_box_that_is_missed_for_a_moment_stays_hidden():
    afterglow, face, none = Afterglow(), np.float32([[0, 0, 10, 10]]), np.empty((0, 4), np.float32)
    steps = [(face, 0), (face + 1, 0.1), (none, 0.2), (face + 50, 0.5), (none, 0.7), (none, 2)]
    assert [afterglow.extend(*step)[:, 0].tolist() for step in steps] == [[0], [1], [1], [50, 1], [50], []]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"redact": ["fase"]}, "redact: .*no class 'fase'"), ({"redact": ["red"], "enabled": False}, "turned off")],
)
def test_redaction_that_could_hide_nothing_is_refused(red_model, red_options, options, cause):
    with pytest.raises(SettingsError, match=cause):
        Detector(red_model, **red_options, **options)
