"""Seeded crowds whose true tracks are known, as a flawed detector would report them."""

from typing import NamedTuple

import numpy as np

from gridsight.analytics.observer import Observer
from gridsight.core.detections import Detections
from gridsight.core.frame import Frame
from gridsight.settings.analytics import AnalyticsSettings

SIZE = 1920, 1080
LABELS = ("person", "car")
MIDDLE_LINE = {"name": "middle", "points": [[0.5, 1], [0.5, 0]]}
MIDDLE_ZONE = {"name": "middle", "points": [[0.4, 0], [0.6, 0], [0.6, 1], [0.4, 1]]}
_PLANE = np.zeros(SIZE[::-1], np.uint8)


class Shot(NamedTuple):
    time: float
    found: Detections
    truth: list
    """Who each box is; None for a false one."""


def detections(boxes, scores=0.9, classes=0, size=SIZE, labels=LABELS):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    scores, classes = (np.broadcast_to(values, len(boxes)) for values in (scores, classes))
    return Detections(boxes, scores.astype(np.float32), classes.astype(np.int32), labels, *size)


def frame_at(time, index=0):
    return Frame((_PLANE,), "gray", *SIZE, time=time, index=index)


def standing_at(x, y, width=80, height=200):
    return [x - width / 2, y - height, x + width / 2, y]


def crowd(seed, people=12, fps=30, seconds=10, dropped=0.1):
    """The shots, and how many walk to the right. Everyone crosses the picture; nearer ones and a pillar hide others."""
    random = np.random.default_rng(seed)
    start, speed = random.uniform(0, seconds, people), random.uniform(180, 320, people)
    rightwards = random.random(people) < 0.5
    floor, sway = random.uniform(350, 1000, people), random.uniform(0, 6, people)
    height = floor * 0.2 + random.uniform(60, 90, people)
    shots = []
    for time in np.arange(0, seconds + SIZE[0] / 180 + 3, 1 / fps).tolist():
        walked = (time - start) * speed + 15 * np.sin(1.5 * time + sway)
        x, y = np.where(rightwards, walked, SIZE[0] - walked), floor + 12 * np.sin(0.7 * time + sway)
        who = np.flatnonzero((x > 60) & (x < SIZE[0] - 60))
        boxes = np.column_stack([x - 0.2 * height, y - height, x + 0.2 * height, y])[who]
        shared = (np.minimum(boxes[:, None, 2:], boxes[:, 2:]) - np.maximum(boxes[:, None, :2], boxes[:, :2])).clip(0)
        hidden = (shared.prod(2) * (y[who] > y[who, None])).max(1, initial=0) / (0.4 * height[who] ** 2)
        scores = random.uniform(0.6, 0.95, len(who)) * (1 - hidden)
        shown = (hidden < 0.7) & (abs(x[who] - 600) > 60) & (random.random(len(who)) > 0.1)
        boxes += random.normal(0, 0.02, boxes.shape) * height[who, None]
        boxes, scores, truth = boxes[shown].tolist(), scores[shown].tolist(), who[shown].tolist()
        if random.random() < 0.05:
            boxes.append(standing_at(random.uniform(50, 1870), random.uniform(200, 1080)))
            scores.append(random.uniform(0.2, 0.7))
            truth.append(None)
        if random.random() >= dropped:
            shots.append(Shot(time, detections(boxes, np.array(scores)), truth))
    return shots, int(rightwards.sum())


def observer(**settings):
    """An observer, and the list that gets its events."""
    watcher, events = Observer(AnalyticsSettings.parse(settings), LABELS), []
    watcher.on_event = events.append
    return watcher, events


def our_ids(shots):
    watcher, _ = observer(track=True)
    return [watcher.update(frame_at(shot.time), shot.found).track_id.tolist() for shot in shots]


def bytetrack_ids(shots, fps):
    """By the published package, with the same thresholds and patience as ours."""
    from cjm_byte_track.core import BYTETracker

    tracker, ids = BYTETracker(track_thresh=0.4, track_buffer=60, frame_rate=fps), []
    tracker.det_thresh = 0.4
    for shot in shots:
        # It does not say which box a track took, but it copies that box's score.
        scores = shot.found.confidence + 1e-9 * np.arange(len(shot.found), dtype=np.float64)
        tracks = tracker.update(np.column_stack([shot.found.boxes, scores]), (1, 1), (1, 1))
        by_score = {track.score: track.track_id for track in tracks}
        ids.append([by_score.get(score, 0) for score in scores.tolist()])
    return ids


def switches(shots, ids):
    """How often someone's id changed, and the share of the true boxes that had an id."""
    last, changes, named = {}, 0, []
    for shot, given in zip(shots, ids):
        for who, id in zip(shot.truth, given):
            if who is not None:
                named.append(bool(id))
                if id:
                    changes += last.get(who, id) != id
                    last[who] = id
    return changes, float(np.mean(named))
