"""What is made of a video's boxes. `docs/analytics.md` explains each key."""

from __future__ import annotations

from typing import List, Literal, Optional, Tuple

from pydantic import Field, field_validator
from typing_extensions import Annotated, Self

from gridsight.settings.base import Strict

Fraction = Annotated[float, Field(ge=0, le=1)]
Point = Tuple[float, float]
_MOST_REGIONS = 32


class Region(Strict):
    name: str = Field(min_length=1, max_length=64, coerce_numbers_to_str=True)
    points: List[Point]
    classes: List[str] = []
    anchor: Literal["bottom", "center"] = "bottom"

    @field_validator("name")
    @classmethod
    def _printable(cls, name: str) -> str:
        if not name.isprintable() or name.isspace():
            raise ValueError("must be one line of text")
        return name

    @field_validator("points")
    @classmethod
    def _within_the_picture(cls, points: list[Point]) -> list[Point]:
        if not all(0 <= number <= 1 for point in points for number in point):
            raise ValueError("x and y run from 0 to 1, not pixels; divide them by the picture's width and height")
        return points


class Zone(Region):
    points: List[Point] = Field(min_length=3, max_length=64)

    @field_validator("points")
    @classmethod
    def _has_an_inside(cls, points: list[Point]) -> list[Point]:
        (x0, y0), *others = points
        rays = [(x - x0, y - y0) for x, y in others]
        if all(abs(ax * by - ay * bx) < 1e-9 for ax, ay in rays for bx, by in rays):
            raise ValueError("they lie on one line, so nothing could be inside")
        return points


class Line(Region):
    points: List[Point] = Field(min_length=2, max_length=2)

    @field_validator("points")
    @classmethod
    def _has_a_length(cls, points: list[Point]) -> list[Point]:
        if max(abs(a - b) for a, b in zip(*points)) < 1e-6:
            raise ValueError("the two ends are the same point")
        return points


class Regions(Strict):
    zones: List[Zone] = Field(default=[], max_length=_MOST_REGIONS)
    lines: List[Line] = Field(default=[], max_length=_MOST_REGIONS)

    @field_validator("zones", "lines")
    @classmethod
    def _unique_names(cls, regions: list[Region]) -> list[Region]:
        names = [region.name for region in regions]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two are named '{name}'")
        return regions


class AnalyticsSettings(Regions):
    track: bool = False
    # Weaker boxes continue a track, but begin none.
    track_confidence: Fraction = 0.4
    # How long a track outlives its last box.
    track_seconds: float = Field(default=2, gt=0, le=600)
    motion_gate: bool = False
    # The change of brightness, of 255, that counts as motion.
    motion_level: int = Field(default=10, ge=1, le=254)
    tiles: Optional[bool] = None
    redact: List[str] = []

    @property
    def regions(self) -> Regions:
        return Regions(zones=self.zones, lines=self.lines)

    def with_regions(self, regions: Regions) -> Self:
        return self.model_copy(update={"zones": regions.zones, "lines": regions.lines})

    @property
    def needs_tracks(self) -> bool:
        return bool(self.track or self.zones or self.lines)
