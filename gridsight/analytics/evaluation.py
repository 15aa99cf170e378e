"""Scores found boxes against true ones, by the rules of COCO's evaluation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Sequence

import numpy as np
from numpy.typing import NDArray

from gridsight.core.detections import Detections

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

RECALLS = np.linspace(0, 1, 101)
_COCO_IOUS = np.linspace(0.5, 0.95, 10)
_COCO_BOXES_PER_CLASS = 100


class Truth(NamedTuple):
    """One photo's true boxes."""

    boxes: Floats
    class_id: NDArray[np.int32]
    crowd: Mask
    """Regions that need not be found, and in which a box is neither right nor extra."""


class Matches(NamedTuple):
    """A row for each least IoU; a column for each found box, or for each true box in `missed`."""

    right: Mask
    extra: Mask
    missed: Mask


@dataclass(frozen=True, eq=False)
class Score:
    """One class over all photos."""

    right: int
    extra: int
    missed: int
    curve: Floats
    """The best precision at each of `RECALLS` or beyond."""
    ap50: float | None
    ap: float | None
    """The mean over IoUs from 0.5 to 0.95. Like `ap50`, None where there is nothing to find."""

    def to_dict(self) -> dict[str, Any]:
        def ratio(part: int, rest: int) -> float | None:
            return part / (part + rest) if part + rest else None

        return {
            "right": self.right,
            "extra": self.extra,
            "missed": self.missed,
            "precision": ratio(self.right, self.extra),
            "recall": ratio(self.right, self.missed),
            "f1": ratio(2 * self.right, self.extra + self.missed),
            "ap50": self.ap50,
            "ap": self.ap,
        }


def match(found: Detections, truth: Truth, min_ious: Sequence[float]) -> Matches:
    """Each box, most confident first, takes the free true box of its class that it overlaps most."""
    overlaps = np.where(found.class_id[:, None] == truth.class_id, _overlaps(found.boxes, truth), 0)
    least = np.minimum(min_ious, 1 - 1e-10)[:, None]
    right = np.zeros((len(least), len(found)), bool)
    free = np.tile(~truth.crowd, (len(least), 1))
    for index in np.flatnonzero((overlaps >= least.min()).any(axis=1)):
        offers = np.where(free & (overlaps[index] >= least), overlaps[index], 0)
        # Of equal overlaps, COCO takes the last.
        best = len(truth.boxes) - 1 - offers[:, ::-1].argmax(axis=1)
        right[:, index] = offers.any(axis=1)
        free[right[:, index], best[right[:, index]]] = False
    in_crowd = overlaps[:, truth.crowd].max(axis=1, initial=0) >= least
    return Matches(right, ~right & ~in_crowd, free)


def score(found: Sequence[Detections], truths: Sequence[Truth], class_id: int, min_iou: float) -> Score:
    """`min_iou` decides the counts and the curve; the two APs have their own."""
    of_class = [boxes[boxes.class_id == class_id] for boxes in found]
    matches = [match(boxes, truth, [min_iou, *_COCO_IOUS]) for boxes, truth in zip(of_class, truths)]
    right, extra = np.hstack([m.right for m in matches]), np.hstack([m.extra for m in matches])
    wanted = count_true(truths, class_id)

    ranks = np.concatenate([np.arange(len(boxes)) for boxes in of_class])
    order = np.argsort(-np.concatenate([boxes.confidence for boxes in of_class]), kind="stable")
    order = order[ranks[order] < _COCO_BOXES_PER_CLASS]
    curves = np.array([_curve(hits[order][(hits | wrong)[order]], wanted) for hits, wrong in zip(right, extra)])
    ap50, ap = (float(curves[1].mean()), float(curves[1:].mean())) if wanted else (None, None)
    return Score(int(right[0].sum()), int(extra[0].sum()), wanted - int(right[0].sum()), curves[0], ap50, ap)


def count_true(truths: Sequence[Truth], class_id: int) -> int:
    return sum(int(((truth.class_id == class_id) & ~truth.crowd).sum()) for truth in truths)


def _overlaps(boxes: NDArray[Any], truth: Truth) -> Floats:
    """IoU; with a crowd, the share of the found box that lies in it."""
    a, b = boxes.astype(np.float64)[:, None], truth.boxes[None]
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(axis=2)
    own, other = ((corners[..., 2:] - corners[..., :2]).prod(axis=2) for corners in (a, b))
    whole = np.where(truth.crowd, own, own + other - shared)
    return np.asarray(np.divide(shared, whole, out=np.zeros_like(shared), where=shared > 0))


def _curve(right: Mask, wanted: int) -> Floats:
    hits = np.cumsum(right)
    precision = np.maximum.accumulate(np.append(hits / np.arange(1, len(hits) + 1), 0)[::-1])[::-1]
    return np.asarray(precision[np.searchsorted(hits / max(wanted, 1), RECALLS)])
