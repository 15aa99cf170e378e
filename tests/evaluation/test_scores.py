import numpy as np
import pytest

from gridsight import Detections
from gridsight.analytics.evaluation import Truth, score
from gridsight.analytics.tuning import choose
from tests.evaluation.oracle import coco_aps, coco_document

LABELS = ("a", "b", "never there")


def detections(boxes, confidence, class_id):
    boxes = np.reshape(boxes, (-1, 4)).astype(np.float32)
    found = Detections(boxes, np.array(confidence, np.float32), np.array(class_id, np.int32), LABELS, 640, 480)
    return found[np.argsort(-found.confidence, kind="stable")]


def truth(boxes, crowd):
    return Truth(np.array(boxes, float), np.zeros(len(boxes), np.int32), np.array(crowd))


@pytest.mark.parametrize("seed", range(12))
def test_ap_is_that_of_pycocotools(seed):
    """Coarse coordinates and confidences make ties; the first photo passes COCO's 100 boxes a class."""
    random = np.random.default_rng(seed)

    def boxes(count):
        corner = random.integers(0, 5, (count, 2)) * 5
        return np.hstack([corner, corner + random.integers(4, 8, (count, 2)) * 5])

    sizes = random.integers(0, 9, 8)
    truths = [Truth(boxes(n).astype(float), random.integers(0, 2, n), random.random(n) < 0.2) for n in sizes]
    found = [
        detections(boxes(n), random.integers(1, 10, n) / 10, random.integers(0, 3, n))
        for n in (400, *random.integers(0, 15, 7))
    ]
    document = coco_document([("", zip(t.class_id, t.boxes, t.crowd)) for t in truths], LABELS)
    for class_id, expected in enumerate(coco_aps(document, found)):
        ours = score(found, truths, class_id, 0.5)
        assert (ours.ap50, ours.ap) == pytest.approx(expected, abs=1e-9)


def test_a_duplicate_is_extra_and_a_box_in_a_crowd_is_not():
    true = truth([(0, 0, 10, 10), (20, 0, 30, 10), (100, 100, 300, 300)], [False, False, True])
    found = detections([(0, 0, 10, 10), (0, 0, 10, 9), (110, 110, 120, 120), (20, 0, 30, 6)], [0.9] * 4, [0] * 4)
    result = score([found], [true], 0, 0.7).to_dict()
    assert [result[key] for key in ("right", "extra", "missed")] == [1, 2, 1]
    assert [result[key] for key in ("precision", "recall", "f1")] == pytest.approx([1 / 3, 1 / 2, 0.4])


def test_finding_nothing_scores_zero():
    result = score([detections([], [], [])], [truth([(0, 0, 9, 9)], [False])], 0, 0.5).to_dict()
    assert (result["ap"], result["recall"], result["precision"]) == (0, 0, None)


def test_tuning_takes_the_better_candidate_and_the_middle_of_the_gap():
    box, elsewhere = (0, 0, 10, 10), (50, 50, 60, 60)
    inverted, separable = (detections([box, elsewhere], scores, [0, 0]) for scores in ([0.3, 0.6], [0.6, 0.21]))
    assert choose([[inverted], [separable]], [truth([box], [False])], 0, 0.5) == (1, 0.41, 1)
