"""What was found in one picture."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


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

    @property
    def labels(self) -> list[str]:
        return [self.class_names[class_id] for class_id in self.class_id.tolist()]

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, selection: Any) -> Detections:
        rows = np.atleast_1d(np.arange(len(self))[selection])
        return replace(self, boxes=self.boxes[rows], confidence=self.confidence[rows], class_id=self.class_id[rows])

    def to_dict(self) -> dict[str, Any]:
        """The result as the CLI and the REST API give it."""
        rows = zip(
            self.class_id.tolist(),
            self.confidence.astype(np.float64).round(4).tolist(),
            self.boxes.astype(np.float64).round(2).tolist(),
        )
        return {
            "width": self.width,
            "height": self.height,
            "detections": [
                {"label": self.class_names[class_id], "class_id": class_id, "confidence": score, "box": box}
                for class_id, score, box in rows
            ],
        }
