"""The state of a video's zones and lines at one frame. Nothing in it changes once it is made."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence


class Tally(NamedTuple):
    """One zone or line."""

    name: str
    points: Sequence[tuple[float, float]]
    """As fractions of the picture's width and height."""
    counts: Mapping[str, Mapping[str, float]]
    """By what is counted, then by label."""
    entry_times: Mapping[int, float]
    """Of the tracks inside, by id."""


class Scene(NamedTuple):
    time: float = 0.0
    zones: Sequence[Tally] = ()
    lines: Sequence[Tally] = ()

    def dwell(self, track_id: int) -> dict[str, float]:
        """The seconds for which a track has been in each zone that holds it."""
        holding = (zone for zone in self.zones if track_id in zone.entry_times)
        return {zone.name: round(self.time - zone.entry_times[track_id], 3) for zone in holding}

    def to_dict(self) -> dict[str, Any]:
        return {
            "zones": {zone.name: zone.counts for zone in self.zones},
            "lines": {line.name: line.counts for line in self.lines},
        }
