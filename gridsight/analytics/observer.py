"""From one video's boxes to its tracks, counts and events."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from gridsight.analytics.events import Event, Sighting
from gridsight.analytics.regions import Counter, LineCounter, ZoneCounter
from gridsight.analytics.tracker import Track, Tracker
from gridsight.core.detections import NO_PARENT, NO_TRACK, Detections
from gridsight.core.frame import Frame
from gridsight.core.scene import Scene
from gridsight.settings.analytics import AnalyticsSettings, Regions
from gridsight.settings.events import Kind

# Each best view holds a whole frame.
_MOST_BEST_VIEWS = 16
# After a pause of this length, what was in the picture says nothing of what is.
_LONGEST_PAUSE_SECONDS = 10
_CLOCK_JITTER_SECONDS = 0.25


class Observer:
    """Give it one frame at a time, in order. `labels` are the classes to track: a cascade's finds are not."""

    def __init__(self, settings: AnalyticsSettings, labels: Sequence[str]) -> None:
        self.on_event: Callable[[Event], None] | None = None
        """Best views are kept only while this is set."""
        self.scene = Scene()
        self.tracks: dict[int, Track] = {}
        self._labels = labels
        self._tracker = Tracker(settings.track_confidence, settings.track_seconds)
        self._longest_pause = max(settings.track_seconds, _LONGEST_PAUSE_SECONDS)
        self._zones: list[Counter] = []
        self._lines: list[Counter] = []
        self._best: dict[int, tuple[float, Sighting]] = {}
        self._now: tuple[Frame, Detections] | None = None
        self._size, self._time, self._wall_offset = (1, 1), 0.0, 0.0
        self.set_regions(settings)

    def set_regions(self, regions: Regions) -> None:
        """Those that are unchanged keep their counts."""
        old = [*self._zones, *self._lines]

        def counter(kind: Callable[..., Counter], region: Any) -> Counter:
            return next((each for each in old if each.region == region), None) or kind(region, self._labels, self._tell)

        zones = [counter(ZoneCounter, zone) for zone in regions.zones]
        lines = [counter(LineCounter, line) for line in regions.lines]
        for gone in set(self._zones).difference(zones):
            for track in self.tracks.values():
                gone.forget(track)
        self._zones, self._lines = zones, lines
        self._resize(self._size)
        self._publish()

    def update(self, frame: Frame, found: Detections) -> Detections:
        """`found`, with its track ids and the scene."""
        if (found.width, found.height) != self._size:
            self.end_tracks()
            self._resize((found.width, found.height))
        elif not -_CLOCK_JITTER_SECONDS < frame.steady_time - self._time <= self._longest_pause:
            self.end_tracks()
        # Time must rise for the tracker, even if the frames' times fall a little.
        self._time = max(frame.steady_time, self._time + 1e-6) if self._tracker.busy else frame.steady_time
        self._wall_offset = frame.time - frame.steady_time

        boxes, scores = found.boxes.tolist(), found.confidence.tolist()
        # No track can begin from, or have the class of, a cascade's find.
        starts = scores if found.parent is None else np.where(found.parent == NO_PARENT, scores, -1).tolist()
        seen, ended = self._tracker.update(boxes, starts, found.class_id.tolist(), self._time)
        self._end(ended)
        ids = [NO_TRACK] * len(boxes)
        for track in seen:
            ids[track.row] = track.id
        found = found.updated(track_id=np.array(ids, np.int64))

        self._now = frame, found
        if self.on_event and not found.carried:
            self._keep_best_views(frame, found, seen, scores)
        for track in seen:
            if track.id not in self.tracks:
                self.tracks[track.id] = track
                self._tell("track_began", track)
        for counter in (*self._zones, *self._lines):
            counter.update(seen)
        self._now = None
        self._publish()
        return found.updated(scene=self.scene) if self._zones or self._lines else found

    def end_tracks(self) -> None:
        """The video has ended, or broken off."""
        self._end(self._tracker.end_all())
        self._publish()

    def _resize(self, size: tuple[int, int]) -> None:
        self._size = size
        for counter in (*self._zones, *self._lines):
            counter.resize(*size)

    def _publish(self) -> None:
        self.scene = Scene(self._time, [zone.tally for zone in self._zones], [line.tally for line in self._lines])

    def _end(self, tracks: Sequence[Track]) -> None:
        for track in tracks:
            for counter in (*self._lines, *self._zones):
                counter.forget(track)
            self._tell("track_ended", track, seconds=round(track.seen - track.began, 3))
            del self.tracks[track.id]
            self._best.pop(track.id, None)

    def _keep_best_views(self, frame: Frame, found: Detections, seen: Sequence[Track], scores: Sequence[float]) -> None:
        """The best is large and confident; but first of all it shows what the cascade looks for."""
        parents = () if found.parent is None else set(found.parent.tolist())
        for track in seen:
            size = (track.width * track.height / (found.width * found.height)) ** 0.5
            quality = scores[track.row] * size + (track.row in parents)
            best = self._best.get(track.id)
            if quality > best[0] if best else len(self._best) < _MOST_BEST_VIEWS:
                self._best[track.id] = quality, Sighting(frame, found, track.row)

    def _tell(self, kind: Kind, track: Track, **fields: Any) -> None:
        if self.on_event:
            sighting = self._best[track.id][1] if track.id in self._best else None
            if sighting is None and self._now:
                sighting = Sighting(*self._now, track.row)
            moment = self._time + self._wall_offset
            self.on_event(Event(kind, moment, track.id, self._labels[track.class_id], sighting=sighting, **fields))
