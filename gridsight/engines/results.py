"""From a batch's rows, in the network's pixels, to each picture's `Detections`."""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Any, Sequence

import numpy as np
from numpy.typing import NDArray

from gridsight.core.detections import Detections
from gridsight.core.job import Job, Rect
from gridsight.engines.lane import Recipe
from gridsight.kernels.cluster import CLASS_ID, CONFIDENCE, ORDER, PICTURE, Rows
from gridsight.kernels.preprocess import InputSpec


class ResultMaker:
    """Sorts, applies top-k, maps back, clips and filters: each once for the whole batch."""

    def __init__(self, recipe: Recipe) -> None:
        rules = recipe.rules
        self._top_k = np.array([math.inf if r.top_k is None else r.top_k for r in rules])
        self._smallest = np.array([(r.min_width, r.min_height) for r in rules])
        self._largest = np.array([(r.max_width or math.inf, r.max_height or math.inf) for r in rules])
        self._margins = np.array([(r.roi_top, r.roi_bottom) for r in rules])
        self._geometry = lru_cache(maxsize=256)(partial(_geometry, recipe.input))
        self._blank = Detections(
            np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int32), recipe.labels, 0, 0
        )
        self._has_top_k = np.isfinite(self._top_k).any()
        self._has_limits = self._smallest.any() or np.isfinite(self._largest).any() or self._margins.any()

    def __call__(self, rows: Rows, jobs: Sequence[Job]) -> list[Detections]:
        if self._has_top_k:
            rows = self._best_of_each_class(rows)
        rows = rows[np.lexsort((rows[:, ORDER], rows[:, CLASS_ID], -rows[:, CONFIDENCE], rows[:, PICTURE]))]
        picture, class_id = rows[:, PICTURE].astype(np.intp), rows[:, CLASS_ID].astype(np.int32)

        sizes = [(job.frame.width, job.frame.height) for job in jobs]
        geometry = np.array([self._geometry(job.crop, size) for job, size in zip(jobs, sizes)], np.float64)
        origin, size, padding, fitted = geometry[picture].reshape(-1, 4, 1, 2).transpose(1, 0, 2, 3)
        corners = np.minimum(np.maximum((rows[:, :4].reshape(-1, 2, 2) - padding) * (size / fitted), 0), size)
        extent = corners[:, 1] - corners[:, 0]
        keep = (extent > 0).all(axis=1)
        if self._has_limits:
            keep &= ((extent >= self._smallest[class_id]) & (extent <= self._largest[class_id])).all(axis=1)
            top, bottom = self._margins[class_id].T
            keep &= (corners[:, 0, 1] >= top) & (corners[:, 1, 1] <= size[:, 0, 1] - bottom)

        boxes = (corners + origin)[keep].reshape(-1, 4).astype(np.float32)
        # First-generation DetectNets have no sigmoid, so their coverage can pass 1.
        confidence, class_id = np.minimum(rows[keep, CONFIDENCE], 1), class_id[keep]
        ends = np.searchsorted(picture[keep], np.arange(len(jobs) + 1)).tolist()
        return [
            self._blank.updated(boxes=boxes[a:b], confidence=confidence[a:b], class_id=class_id[a:b], width=w, height=h)
            for (w, h), a, b in zip(sizes, ends, ends[1:])
        ]

    def _best_of_each_class(self, rows: Rows) -> NDArray[Any]:
        group = rows[:, PICTURE] * len(self._top_k) + rows[:, CLASS_ID]
        order = np.lexsort((rows[:, ORDER], -rows[:, CONFIDENCE], group))
        rows, group = rows[order], group[order]
        rank = np.arange(len(rows)) - np.searchsorted(group, group)
        return np.asarray(rows[rank < self._top_k[rows[:, CLASS_ID].astype(np.intp)]])


def _geometry(spec: InputSpec, crop: Rect | None, size: tuple[int, int]) -> tuple[int, ...]:
    """The part of the picture that was looked at, and then its place in the network's input."""
    region = crop or Rect(0, 0, *size)
    return (*region, *spec.placement(region.width, region.height))
