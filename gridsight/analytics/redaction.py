"""Which parts of a video's frames to hide."""

from __future__ import annotations

import numpy as np

from gridsight.analytics.boxes import Boxes, areas, overlaps

_HOLD_SECONDS = 0.5
_REPLACED_IOU = 0.3


class Afterglow:
    """Keeps a box hidden for a moment after it was last found, so that one missed frame shows no face."""

    def __init__(self) -> None:
        self._boxes: Boxes = np.empty((0, 4), np.float32)
        self._times = np.empty(0)

    def extend(self, boxes: Boxes, time: float) -> Boxes:
        held = abs(time - self._times) <= _HOLD_SECONDS
        if len(boxes) and held.any():
            old = self._boxes[:, None]
            shared = overlaps(old, boxes).prod(axis=2)
            held &= (shared <= _REPLACED_IOU * (areas(old) + areas(boxes) - shared)).all(axis=1)
        self._boxes = np.concatenate([boxes, self._boxes[held]])
        self._times = np.concatenate([np.full(len(boxes), time), self._times[held]])
        return self._boxes
