"""From a batch's rows, in the network's pixels, to each picture's `Detections`."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np
from numpy.typing import NDArray

from gridsight.core.detections import Detections
from gridsight.core.job import Job
from gridsight.engines.lane import Recipe
from gridsight.kernels.cluster import CLASS_ID, CONFIDENCE, ORDER, PICTURE, Rows


class ResultMaker:
    """Sorts, applies top-k, maps back, clips and filters: each once for the whole batch."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        rules = recipe.rules
        self._top_k = np.array([math.inf if r.top_k is None else r.top_k for r in rules])
        self._smallest = np.array([(r.min_width, r.min_height) for r in rules])
        self._largest = np.array([(r.max_width or math.inf, r.max_height or math.inf) for r in rules])
        self._margins = np.array([(r.roi_top, r.roi_bottom) for r in rules])
        self._has_top_k = np.isfinite(self._top_k).any()
        self._has_limits = self._smallest.any() or np.isfinite(self._largest).any() or self._margins.any()

    def __call__(self, rows: Rows, jobs: Sequence[Job]) -> list[Detections]:
        if self._has_top_k:
            rows = self._best_of_each_class(rows)
        rows = rows[np.lexsort((rows[:, ORDER], rows[:, CLASS_ID], -rows[:, CONFIDENCE], rows[:, PICTURE]))]
        picture, class_id = rows[:, PICTURE].astype(np.intp), rows[:, CLASS_ID].astype(np.int32)

        regions = [job.region for job in jobs]
        geometry = np.array([(*r, *self._recipe.input.placement(r.width, r.height)) for r in regions], np.float64)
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
            Detections(
                boxes[a:b],
                confidence[a:b],
                class_id[a:b],
                self._recipe.labels,
                job.frame.width,
                job.frame.height,
            )
            for job, a, b in zip(jobs, ends, ends[1:])
        ]

    def _best_of_each_class(self, rows: Rows) -> NDArray[Any]:
        group = rows[:, PICTURE] * len(self._top_k) + rows[:, CLASS_ID]
        order = np.lexsort((rows[:, ORDER], -rows[:, CONFIDENCE], group))
        rows, group = rows[order], group[order]
        rank = np.arange(len(rows)) - np.searchsorted(group, group)
        return np.asarray(rows[rank < self._top_k[rows[:, CLASS_ID].astype(np.intp)]])
