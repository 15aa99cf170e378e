"""What happened in a video."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from gridsight.core.detections import Detections
from gridsight.core.frame import Frame
from gridsight.settings.events import Kind


class Sighting(NamedTuple):
    """One object in one frame."""

    frame: Frame
    detections: Detections
    row: int

    @property
    def subject(self) -> Detections:
        """The object, then what a cascade found in it."""
        parent = self.detections.parent
        children = () if parent is None else np.flatnonzero(parent == self.row)
        return self.detections[[self.row, *children]].updated(scene=None)


@dataclass(frozen=True)
class Event:
    kind: Kind
    time: float
    """By the frames' clock."""
    track_id: int | None = None
    label: str | None = None
    zone: str | None = None
    line: str | None = None
    direction: Literal["in", "out"] | None = None
    seconds: float | None = None
    """The stay in a zone that was left, or the life of a track that ended."""
    sighting: Sighting | None = None
    """The track's best view so far."""

    def to_dict(self) -> dict[str, Any]:
        record = {key: value for key, value in vars(self).items() if value is not None and key != "sighting"}
        record["time"] = round(self.time, 6)
        if self.sighting:
            seen = self.sighting.subject.to_dict()
            subject, *children = seen["detections"]
            record.update(frame=self.sighting.frame.index, width=seen["width"], height=seen["height"])
            record.update(confidence=subject["confidence"], box=subject["box"])
            if children:
                record["children"] = [{key: child[key] for key in ("label", "confidence", "box")} for child in children]
        return record
