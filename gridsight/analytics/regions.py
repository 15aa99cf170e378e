"""Counts tracks in zones and over lines."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

from gridsight.analytics.polygon import Polygon
from gridsight.analytics.tracker import Track
from gridsight.core.scene import Tally
from gridsight.settings.analytics import Line, Region, Zone
from gridsight.settings.events import Kind
from gridsight.settings.model import class_id_of

Report = Callable[..., None]
"""Told an event's kind, its track, and its other fields by name."""

# Jitter grows with the box. So a track has left a zone, or passed a line, only by this share of its size.
_MARGIN = 0.15
# A box whose lower part is hidden for a moment jumps far.
_LEAVING_SECONDS = 0.5


class Counter:
    """`update` gets the tracks that a frame shows, and `forget` each track that ends."""

    counted: tuple[str, ...]

    def __init__(self, region: Region, labels: Sequence[str], report: Report) -> None:
        self.region, self._labels, self._report = region, labels, report
        origin = f"{type(region).__name__.lower()} '{region.name}'"
        self._classes = {class_id_of(name, labels, origin) for name in region.classes} or set(range(len(labels)))
        self._anchor = 0.5 if region.anchor == "bottom" else 0.0
        self._counts: dict[str, dict[str, float]] = {name: {} for name in self.counted}
        self._entry_times: dict[int, float] = {}
        self._tally: Tally | None = None
        self.resize(1, 1)

    def resize(self, width: int, height: int) -> None:
        self._points = [(x * width, y * height) for x, y in self.region.points]

    def update(self, tracks: Sequence[Track]) -> None:
        raise NotImplementedError

    def forget(self, track: Track) -> None:
        raise NotImplementedError

    @property
    def tally(self) -> Tally:
        if self._tally is None:
            counts = {name: dict(by_label) for name, by_label in self._counts.items()}
            self._tally = Tally(self.region.name, self.region.points, counts, dict(self._entry_times))
        return self._tally

    def _count(self, kind: Kind, track: Track, amounts: dict[str, float], **fields: Any) -> None:
        label = self._labels[track.class_id]
        for name, amount in amounts.items():
            self._counts[name][label] = round(self._counts[name].get(label, 0) + amount, 3)
        self._tally = None
        self._report(kind, track, **fields)


class ZoneCounter(Counter):
    counted = ("occupancy", "entered", "left", "dwell_seconds")

    def __init__(self, zone: Zone, labels: Sequence[str], report: Report) -> None:
        super().__init__(zone, labels, report)
        self._outside_since: dict[int, float] = {}

    def resize(self, width: int, height: int) -> None:
        super().resize(width, height)
        self._polygon = Polygon(self._points)
        self._right, self._bottom = width * 0.99, height * 0.99
        self._left, self._top = width * 0.01, height * 0.01

    def update(self, tracks: Sequence[Track]) -> None:
        for track in tracks:
            if track.class_id not in self._classes:
                continue
            # A box that the picture's edge cuts off still lies in a zone that was drawn up to that edge.
            x, y = track.x, track.y + self._anchor * track.height
            if not (self._left < x < self._right and self._top < y < self._bottom):
                x, y = min(max(x, self._left), self._right), min(max(y, self._top), self._bottom)
            inside = self._polygon.holds(x, y)
            if track.id not in self._entry_times:
                if inside:
                    self._entry_times[track.id] = track.seen
                    self._count("zone_entered", track, {"occupancy": 1, "entered": 1}, zone=self.region.name)
            elif inside or self._polygon.distance(x, y) < _margin(track):
                self._outside_since.pop(track.id, None)
            elif track.seen - self._outside_since.setdefault(track.id, track.seen) >= _LEAVING_SECONDS:
                self.forget(track)

    def forget(self, track: Track) -> None:
        if track.id in self._entry_times:
            seconds = round(self._outside_since.pop(track.id, track.seen) - self._entry_times.pop(track.id), 3)
            amounts = {"occupancy": -1, "left": 1, "dwell_seconds": seconds}
            self._count("zone_left", track, amounts, zone=self.region.name, seconds=seconds)


class _Walk:
    """A track's way as a line sees it: `along` from its first end, and `beside` it, to the right."""

    __slots__ = ("along", "beside", "on_the_right", "went_through")

    def __init__(self, along: float, beside: float) -> None:
        self.along, self.beside = along, beside
        self.on_the_right = beside > 0
        """The side on which it was last clear of the line."""
        self.went_through = False
        """Whether it last changed sides between the ends, and not round them."""


class LineCounter(Counter):
    counted = ("in", "out")

    def __init__(self, line: Line, labels: Sequence[str], report: Report) -> None:
        super().__init__(line, labels, report)
        self._walks: dict[int, _Walk] = {}

    def resize(self, width: int, height: int) -> None:
        super().resize(width, height)
        (self._x, self._y), (x, y) = self._points
        self._length = math.hypot(x - self._x, y - self._y)
        self._cos, self._sin = (x - self._x) / self._length, (y - self._y) / self._length

    def update(self, tracks: Sequence[Track]) -> None:
        for track in tracks:
            if track.class_id not in self._classes:
                continue
            along, beside = self._place(track.x, track.y + self._anchor * track.height)
            walk = self._walks.get(track.id)
            if walk is None:
                walk = self._walks[track.id] = self._first_walk(track, along, beside)
            if (beside > 0) != (walk.beside > 0):
                meeting = walk.along + (along - walk.along) * walk.beside / (walk.beside - beside)
                walk.went_through = 0 <= meeting <= self._length
            walk.along, walk.beside = along, beside
            if (beside > 0) != walk.on_the_right and abs(beside) > _margin(track):
                self._settle(track, walk)

    def forget(self, track: Track) -> None:
        walk = self._walks.pop(track.id, None)
        # One that vanishes just past the line, as through a door, has crossed it.
        if walk and (walk.beside > 0) != walk.on_the_right:
            self._settle(track, walk)

    def _first_walk(self, track: Track, along: float, beside: float) -> _Walk:
        """A new track's way starts before it had an id. An old one's does not, if it is the line that is new."""
        if track.named != track.seen:
            return _Walk(along, beside)
        left, top, right, bottom = track.first_box
        return _Walk(*self._place((left + right) / 2, (top + bottom) / 2 + self._anchor * (bottom - top)))

    def _place(self, x: float, y: float) -> tuple[float, float]:
        x, y = x - self._x, y - self._y
        return x * self._cos + y * self._sin, y * self._cos - x * self._sin

    def _settle(self, track: Track, walk: _Walk) -> None:
        walk.on_the_right = not walk.on_the_right
        if walk.went_through:
            direction = "in" if walk.on_the_right else "out"
            self._count("line_crossed", track, {direction: 1}, line=self.region.name, direction=direction)


def _margin(track: Track) -> float:
    return _MARGIN * math.sqrt(track.width * track.height)
