"""Arithmetic on sets of boxes."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
from numpy.typing import NDArray

from gridsight.core.detections import Detections

Boxes = NDArray[np.float32]


def areas(boxes: Boxes) -> NDArray[Any]:
    return np.asarray((boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1]))


def overlaps(boxes: Boxes, others: Boxes) -> NDArray[Any]:
    """The width and the height that they share; the arguments broadcast."""
    shared = np.minimum(boxes[..., 2:], others[..., 2:]) - np.maximum(boxes[..., :2], others[..., :2])
    return np.asarray(np.maximum(shared, 0))


def joined(parts: Sequence[Detections]) -> Detections:
    """The rows of one picture's parts, one part after another."""
    return parts[0].updated(
        boxes=np.concatenate([part.boxes for part in parts]),
        confidence=np.concatenate([part.confidence for part in parts]),
        class_id=np.concatenate([part.class_id for part in parts]),
    )


def best_first(found: Detections) -> Detections:
    return found[np.argsort(-found.confidence, kind="stable")]
