"""What was found in one picture."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gridsight.core.scene import Scene

NO_TRACK, NO_PARENT = 0, -1


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays, by falling confidence. Index with a mask, a slice or indices to filter them all."""

    boxes: NDArray[np.float32]
    """(n, 4): x1, y1, x2, y2 in pixels of the upright picture."""
    confidence: NDArray[np.float32]
    class_id: NDArray[np.int32]
    class_names: tuple[str, ...]
    """Every label of the model, by class id."""
    width: int
    height: int
    track_id: NDArray[np.int64] | None = None
    """With tracking: from 1, or `NO_TRACK` for a box that is in no track yet."""
    parent: NDArray[np.int32] | None = None
    """With a cascade: the row of the box in whose crop each was found, or `NO_PARENT`."""
    carried: bool | None = None
    """With a motion gate: whether the boxes are those of an earlier frame."""
    scene: Scene | None = None
    redacted: NDArray[np.float32] | None = None
    """(m, 4): what every drawing must hide. Filtering the rows leaves it whole."""

    @property
    def labels(self) -> list[str]:
        return [self.class_names[class_id] for class_id in self.class_id.tolist()]

    def updated(self, **fields: Any) -> Detections:
        """As `dataclasses.replace`, which takes several times as long."""
        copy = object.__new__(Detections)
        copy.__dict__.update(self.__dict__, **fields)
        return copy

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, selection: Any) -> Detections:
        if isinstance(selection, bool):  # `found[found.labels == "car"]` would give nothing, unnoticed
            raise TypeError("index with a mask, not one bool; `labels` is a list, so make the mask from `class_id`")
        rows = np.atleast_1d(np.arange(len(self))[selection])
        parent = self.parent
        if parent is not None:
            # The spare last entry is where NO_PARENT points.
            new_rows = np.full(len(self) + 1, NO_PARENT, np.int32)
            new_rows[rows] = np.arange(len(rows))
            parent = new_rows[parent[rows]]
        return self.updated(
            boxes=self.boxes[rows],
            confidence=self.confidence[rows],
            class_id=self.class_id[rows],
            track_id=None if self.track_id is None else self.track_id[rows],
            parent=parent,
        )

    def to_dict(self) -> dict[str, Any]:
        """The result as the CLI and the REST API give it."""
        rows = zip(
            self.class_id.tolist(),
            self.confidence.astype(np.float64).round(4).tolist(),
            self.boxes.astype(np.float64).round(2).tolist(),
        )
        records = [
            {"label": self.class_names[class_id], "class_id": class_id, "confidence": score, "box": box}
            for class_id, score, box in rows
        ]
        for key, column, absent in (("track_id", self.track_id, NO_TRACK), ("parent", self.parent, NO_PARENT)):
            for record, value in zip(records, () if column is None else column.tolist()):
                if value != absent:
                    record[key] = value
        result = {"width": self.width, "height": self.height, "detections": records}
        if self.carried is not None:
            result["carried"] = self.carried
        if self.scene:
            result.update(self.scene.to_dict())
            for record in records:
                if dwell := self.scene.dwell(record.get("track_id", NO_TRACK)):
                    record["dwell"] = dwell
        return result
