"""Chooses the clustering and threshold that give a class its best F1."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from gridsight.analytics.evaluation import Truth, count_true, match
from gridsight.core.detections import Detections

LOWEST_THRESHOLD = 0.01

_OPEN = {"threshold": LOWEST_THRESHOLD, "coverage_threshold": 0.005}
_DBSCAN = {**_OPEN, "min_samples": 1, "min_cluster_height": 4}
# Few and far apart: a fine search would fit the noise of a small set. Of equals, the first wins.
CANDIDATES: list[dict[str, Any]] = [
    {"threshold": LOWEST_THRESHOLD},
    *({**_OPEN, "clustering": "nms", "nms_iou": iou} for iou in (0.3, 0.5, 0.1)),
    *(
        {**_DBSCAN, "clustering": "dbscan", "eps": eps, "min_coverage_sum": total}
        for total in (0.9, 3)
        for eps in (0.3, 0.5, 0.15, 0.7)
    ),
    {**_DBSCAN, "clustering": "hybrid", "eps": 0.3, "min_coverage_sum": 0.9, "nms_iou": 0.3},
]


class Choice(NamedTuple):
    candidate: int
    threshold: float
    f1: float


def choose(found: Sequence[Sequence[Detections]], truths: Sequence[Truth], class_id: int, min_iou: float) -> Choice:
    """`found` holds, for each candidate, its boxes in each photo."""
    choices = [Choice(index, *best_threshold(boxes, truths, class_id, min_iou)) for index, boxes in enumerate(found)]
    return max(choices, key=lambda choice: choice.f1)


def best_threshold(
    found: Sequence[Detections], truths: Sequence[Truth], class_id: int, min_iou: float
) -> tuple[float, float]:
    """The threshold, in hundredths, and its F1. Of equally good ones, the middle one."""
    right, extra = [], []
    for boxes, truth in zip(found, truths):
        boxes = boxes[boxes.class_id == class_id]
        matches = match(boxes, truth, [min_iou])
        right.append(boxes.confidence[matches.right[0]])
        extra.append(boxes.confidence[matches.extra[0]])
    thresholds = np.arange(1, 100) / 100
    hits, wrong = (
        len(scores) - np.searchsorted(scores, thresholds.astype(np.float32))
        for scores in (np.sort(np.concatenate(right)), np.sort(np.concatenate(extra)))
    )
    f1 = 2 * hits / np.maximum(hits + wrong + count_true(truths, class_id), 1)
    best = np.flatnonzero(f1 == f1.max())
    return float(thresholds[best[len(best) // 2]]), float(f1.max())
