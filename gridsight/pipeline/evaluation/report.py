"""The scores of a set of answers, their plot, and the worst photos drawn."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any, Sequence

import numpy as np

from gridsight.analytics.evaluation import RECALLS, Matches, match, score
from gridsight.core.detections import Detections
from gridsight.media.draw import PALETTE, annotated_jpeg
from gridsight.media.photos import Photo
from gridsight.media.plot import precision_recall_svg
from gridsight.pipeline.evaluation.exam import Answer

# Places in the palette: green, amber and red.
_COLORS = {"right": 0, "missed": 1, "extra": 7}
_LONGEST_SIDE = 1920


class Report:
    def __init__(self, answers: Sequence[Answer], class_ids: Sequence[int], min_iou: float) -> None:
        self._answers, self._min_iou = answers, min_iou
        found, truths = [answer.found for answer in answers], [answer.truth for answer in answers]
        self._scores = {found[0].class_names[index]: score(found, truths, index, min_iou) for index in class_ids}

    def to_dict(self) -> dict[str, Any]:
        classes = {label: result.to_dict() for label, result in self._scores.items()}
        aps = {key: [row[key] for row in classes.values() if row[key] is not None] for key in ("ap50", "ap")}
        means = {key: mean(values) if values else None for key, values in aps.items()}
        return {"photos": len(self._answers), "iou": self._min_iou, "classes": classes, **means}

    def write_plot(self, path: Path) -> None:
        curves = {label: zip(RECALLS, result.curve) for label, result in self._scores.items() if result.ap is not None}
        path.write_bytes(precision_recall_svg(curves, f"{len(self._answers)} photos, IoU {self._min_iou:g}"))

    def draw_worst(self, folder: Path, count: int) -> list[dict[str, Any]]:
        """Those with the most missed and extra boxes, in place of an earlier run's."""
        for stale in folder.glob("worst-[0-9][0-9][0-9].jpg"):
            stale.unlink()
        judged = [(answer, match(answer.found, answer.truth, [self._min_iou])) for answer in self._answers]
        faulty = [(answer, matches) for answer, matches in judged if _mistakes(matches)]
        worst = sorted(faulty, key=lambda pair: -_mistakes(pair[1]))[:count]
        drawn = []
        for rank, (answer, matches) in enumerate(worst, 1):
            name = f"worst-{rank:03}.jpg"
            frame = Photo.read(answer.path).decode()
            (folder / name).write_bytes(annotated_jpeg(frame, _verdicts(answer, matches), _LONGEST_SIDE))
            counts = {"missed": int(matches.missed.sum()), "extra": int(matches.extra.sum())}
            drawn.append({"photo": str(answer.path), "drawing": name, **counts})
        return drawn


def _mistakes(matches: Matches) -> int:
    return int(matches.extra.sum() + matches.missed.sum())


def _verdicts(answer: Answer, matches: Matches) -> Detections:
    """Boxes whose class stands for a label and a verdict, so that each verdict has one colour."""
    found, truth = answer.found, answer.truth
    names = [""] * (len(found.class_names) * len(PALETTE))
    for verdict, color in _COLORS.items():
        names[color :: len(PALETTE)] = [f"{verdict}: {label}" for label in found.class_names]
    (right,), (extra,), (missed,) = matches
    found, colors = found[right | extra], np.where(right, _COLORS["right"], _COLORS["extra"])[right | extra]
    ids = [found.class_id * len(PALETTE) + colors, truth.class_id[missed] * len(PALETTE) + _COLORS["missed"]]
    return replace(
        found,
        boxes=np.vstack([found.boxes, truth.boxes[missed]]).astype(np.float32),
        confidence=np.pad(found.confidence, (0, int(missed.sum()))),
        class_id=np.concatenate(ids).astype(np.int32),
        class_names=tuple(names),
    )
