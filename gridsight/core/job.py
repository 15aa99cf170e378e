"""One frame's place in a batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from gridsight.core.errors import InputError
from gridsight.core.frame import Frame


class Rect(NamedTuple):
    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True)
class Job:
    """Checked when it is made, so that a bad one never joins a batch."""

    frame: Frame
    threshold: float | None = None
    """Replaces the threshold of every class."""
    crop: Rect | None = None
    """Look at this part of the upright picture only. Boxes still refer to the whole."""

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise InputError(f"threshold must lie between 0 and 1, not {self.threshold}")
        if self.crop is not None:
            x, y, width, height = self.crop
            if not (0 <= x < x + width <= self.frame.width and 0 <= y < y + height <= self.frame.height):
                raise InputError(f"{self.crop} is not inside the {self.frame.width}x{self.frame.height} picture")

    @property
    def region(self) -> Rect:
        return self.crop or Rect(0, 0, self.frame.width, self.frame.height)
