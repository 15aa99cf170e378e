"""Gives boxes lasting ids by ByteTrack's method, with time in seconds, so that dropped frames do no harm.

It works on Python floats: for tens of boxes they are several times faster than NumPy's calls.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left
from operator import itemgetter
from typing import Iterator, NamedTuple, Sequence

from gridsight.core.detections import NO_TRACK

Box = Sequence[float]

# The Kalman filter's variances, with the box's size as the unit of length.
_BOX_NOISE, _FIRST_SPEED_NOISE = 0.05**2, 1.5**2
_DRIFT_PER_SECOND, _SPEED_CHANGE_PER_SECOND = 0.03, 0.3
_SIZE_SECONDS = 0.1
# The IoU that a confident box needs, that a weak one needs, and that grown boxes need.
_STRONG_IOU, _WEAK_IOU, _GROWN_IOU = 0.2, 0.5, 0.2
_MOST_GROWTH = 0.5
# A new track gets its id after this long, unless it is missed for as long first.
_TRIAL_SECONDS = 0.15
# A confident box that lies this far inside a tracked one of its class may be a part of that object.
_PART_SHARE, _PART_TRIAL_SECONDS = 0.8, 1.0


class Track:
    """A box that moves at a steady speed. Both axes have the same uncertainty, so one covariance serves them."""

    __slots__ = (
        *("began", "class_id", "first_box", "id", "named", "row", "seen", "trial_ends"),
        *("height", "speed_x", "speed_y", "width", "x", "y"),
        *("covariance", "place_variance", "speed_variance"),
    )

    def __init__(self, box: Box, class_id: int, row: int, time: float) -> None:
        self.id, self.class_id, self.first_box = NO_TRACK, class_id, box
        self.row = row
        """Of its box in the frame in which it was last `seen`."""
        self.began = self.named = self.seen = time
        """When it had its first box, got its id, and had its last box."""
        self.trial_ends = time + _TRIAL_SECONDS
        left, top, right, bottom = box
        self.x, self.y, self.width, self.height = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
        self.speed_x = self.speed_y = 0.0
        self.place_variance, self.covariance, self.speed_variance = _BOX_NOISE, 0.0, _FIRST_SPEED_NOISE

    def predict(self, seconds: float) -> None:
        self.x += self.speed_x * seconds
        self.y += self.speed_y * seconds
        spread = self.speed_variance * seconds
        self.place_variance += (2 * self.covariance + spread + _DRIFT_PER_SECOND) * seconds
        self.covariance += spread
        self.speed_variance += _SPEED_CHANGE_PER_SECOND * seconds

    def correct(self, box: Box, row: int, time: float) -> None:
        left, top, right, bottom = box
        total = self.place_variance + _BOX_NOISE
        gain, speed_gain = self.place_variance / total, self.covariance / total
        off_x, off_y = (left + right) / 2 - self.x, (top + bottom) / 2 - self.y
        self.x += gain * off_x
        self.y += gain * off_y
        self.speed_x += speed_gain * off_x
        self.speed_y += speed_gain * off_y
        self.speed_variance -= speed_gain * self.covariance
        self.covariance *= 1 - gain
        self.place_variance *= 1 - gain
        size_gain = 1 - _SIZE_SECONDS / (_SIZE_SECONDS + time - self.seen)
        self.width += size_gain * (right - left - self.width)
        self.height += size_gain * (bottom - top - self.height)
        self.row, self.seen = row, time


class Step(NamedTuple):
    seen: list[Track]
    """The tracks with an id that have a box in this frame."""
    ended: list[Track]


class Tracker:
    """Boxes under `confidence` continue a track but begin none. A track ends `patience` seconds after its last box."""

    def __init__(self, confidence: float, patience: float) -> None:
        self._confidence, self._patience = confidence, patience
        self._tracks: list[Track] = []
        self._ids = itertools.count(1)
        self._time = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._tracks)

    def update(self, boxes: Sequence[Box], scores: Sequence[float], classes: Sequence[int], time: float) -> Step:
        """`time` must rise from call to call while it is `busy`."""
        seconds, self._time = time - self._time, time
        for track in self._tracks:
            track.predict(seconds)
        free = set(range(len(boxes)))
        for _, track, row in sorted(self._pairs(boxes, scores, classes), key=itemgetter(0), reverse=True):
            if row in free and track.seen != time:
                free.remove(row)
                track.correct(boxes[row], row, time)

        step, kept = Step([], []), []
        for track in self._tracks:
            if track.seen == time:
                if not track.id and time >= track.trial_ends:
                    track.id, track.named = next(self._ids), time
                if track.id:
                    step.seen.append(track)
            elif time - track.seen > (self._patience if track.id else _TRIAL_SECONDS):
                if track.id:
                    step.ended.append(track)
                continue
            kept.append(track)
        for row in sorted(free):
            if scores[row] >= self._confidence:
                track = Track(boxes[row], classes[row], row, time)
                if any(other.class_id == track.class_id and _nested(track, other) for other in step.seen):
                    track.trial_ends = time + _PART_TRIAL_SECONDS
                kept.append(track)
        self._tracks = kept
        return step

    def end_all(self) -> list[Track]:
        tracks, self._tracks = self._tracks, []
        return [track for track in tracks if track.id]

    def _pairs(
        self, boxes: Sequence[Box], scores: Sequence[float], classes: Sequence[int]
    ) -> Iterator[tuple[float, Track, int]]:
        """Each box that could be a track's, with a rank. Only those near it are tried, so crowds stay cheap."""
        if not boxes:
            return
        from_left = sorted([(x1, y1, x2, y2, row) for row, (x1, y1, x2, y2) in enumerate(boxes)])
        lefts = [box[0] for box in from_left]
        widest = max([box[2] - box[0] for box in boxes])
        for track in self._tracks:
            width, height = track.width, track.height
            x1, y1 = track.x - width / 2, track.y - height / 2
            x2, y2 = x1 + width, y1 + height
            # The less sure its place, the more both boxes are grown, so that a fast or hidden object is found again.
            growth = min(2 * track.place_variance**0.5, _MOST_GROWTH)
            more_x, more_y = 2 * growth * width, 2 * growth * height
            far_left, far_top, far_bottom = x1 - more_x, y1 - more_y, y2 + more_y
            near = from_left[bisect_left(lefts, far_left - widest) : bisect_left(lefts, x2 + more_x)]
            for left, top, right, bottom, row in near:
                if right <= far_left or bottom <= far_top or top >= far_bottom or classes[row] != track.class_id:
                    continue
                across = (x2 if x2 < right else right) - (x1 if x1 > left else left)
                down = (y2 if y2 < bottom else bottom) - (y1 if y1 > top else top)
                shared = across * down if across > 0 and down > 0 else 0
                iou = shared and shared / (width * height + (right - left) * (bottom - top) - shared)
                # In turn: confident boxes, weak ones, tracks on trial, grown boxes.
                if scores[row] < self._confidence:
                    if iou >= _WEAK_IOU:
                        yield (4 if track.id else 0) + iou, track, row
                elif iou >= _STRONG_IOU:
                    yield (6 if track.id else 3) + iou, track, row
                else:
                    shared = (across + more_x) * (down + more_y)
                    both = (width + more_x) * (height + more_y) + (right - left + more_x) * (bottom - top + more_y)
                    if (iou := shared / (both - shared)) >= _GROWN_IOU:
                        yield (2 if track.id else 1) + iou, track, row


def _nested(one: Track, other: Track) -> bool:
    across = min((one.width + other.width) / 2 - abs(one.x - other.x), one.width, other.width)
    down = min((one.height + other.height) / 2 - abs(one.y - other.y), one.height, other.height)
    return across > 0 and across * down > _PART_SHARE * min(one.width * one.height, other.width * other.height)
