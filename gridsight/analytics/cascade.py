"""Chooses the boxes that a second model looks into, and adds what it finds to the first one's result."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

import numpy as np
from numpy.typing import NDArray

from gridsight.analytics.boxes import Boxes, areas, best_first, joined, overlaps
from gridsight.core.detections import NO_PARENT, Detections
from gridsight.core.job import Rect
from gridsight.settings.model import Crops, class_id_of

_SAME_IOU = 0.5


class Choice(NamedTuple):
    rows: list[int]
    crops: list[Rect]
    unsearched: Boxes
    """Parents that are too many or too large, and so may hold something that was not found."""


class Cascade:
    def __init__(self, crops: Crops, first_labels: Sequence[str], second_labels: Sequence[str]) -> None:
        self.labels = (*first_labels, *second_labels)
        self._first_count, self._limit = len(first_labels), crops.limit
        self._is_parent = np.full(len(first_labels), not crops.classes)
        self._is_parent[[class_id_of(key, first_labels, "crops.classes") for key in crops.classes]] = True
        self._smallest = crops.min_width, crops.min_height
        self._largest = crops.max_width or math.inf, crops.max_height or math.inf

    def choose(self, found: Detections) -> Choice:
        sizes = found.boxes[:, 2:] - found.boxes[:, :2]
        left_over = self._is_parent[found.class_id] & (sizes >= self._smallest).all(axis=1)
        rows = np.flatnonzero(left_over & (sizes <= self._largest).all(axis=1))[: self._limit]
        left_over[rows] = False
        crops = []
        for left, top, right, bottom in found.boxes[rows].tolist():
            x, y = min(int(left), found.width - 1), min(int(top), found.height - 1)
            crops.append(Rect(x, y, max(1, math.ceil(right) - x), max(1, math.ceil(bottom) - y)))
        return Choice(rows.tolist(), crops, found.boxes[left_over])

    def attach(self, found: Detections, rows: Sequence[int], finds: Sequence[Detections]) -> Detections:
        """`finds` are the results for the crops of `rows`."""
        both = joined([found, *finds]).updated(class_names=self.labels)
        both.class_id[len(found) :] += self._first_count
        parent = np.repeat(np.array([NO_PARENT, *rows], np.int32), [len(part) for part in (found, *finds)])
        both = both.updated(parent=parent)
        return best_first(both[_without_repeats(both, parent)] if len(finds) > 1 else both)


def _without_repeats(found: Detections, parent: NDArray[np.int32]) -> list[int]:
    """Where parents overlap, one object is found in each. It stays with the parent in which it was seen best."""
    boxes, kept = found.boxes, np.flatnonzero(parent == NO_PARENT).tolist()
    children = np.flatnonzero(parent != NO_PARENT)
    waiting = children[np.argsort(-found.confidence[children], kind="stable")]
    while len(waiting):
        row, waiting = waiting[0], waiting[1:]
        kept.append(row)
        shared = overlaps(boxes[row], boxes[waiting]).prod(axis=1)
        same = shared > _SAME_IOU * (areas(boxes[row]) + areas(boxes[waiting]) - shared)
        waiting = waiting[~(same & (found.class_id[waiting] == found.class_id[row]) & (parent[waiting] != parent[row]))]
    return list(kept)
