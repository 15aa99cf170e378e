"""`python -m benchmarks.analytics`: what tracks, counts and the gate cost, and id switches beside ByteTrack's."""

from __future__ import annotations

import time
from typing import Any, Callable, Sequence

import numpy as np

from gridsight.analytics.gate import SAMPLED_ROWS, MotionGate
from gridsight.core.frame import Frame
from gridsight.pipeline.brightness import brightness_rows
from tests.analytics import scenes


def microseconds(step: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> float:
    """Of this thread's own processor time, so that a busy machine changes it little."""
    started = time.thread_time()
    for arguments in calls:
        step(*arguments)
    return (time.thread_time() - started) / len(calls) * 1e6


def counting(people: int) -> float:
    random = np.random.default_rng(0)
    homes, phases = random.uniform((300, 250), (1620, 1050), (people, 2)), random.uniform(0, 6, people)
    calls = []
    for seconds in (np.arange(900) / 30).tolist():
        boxes = [scenes.standing_at(x + 200 * np.sin(seconds + phase), y) for (x, y), phase in zip(homes, phases)]
        calls.append((scenes.frame_at(seconds), scenes.detections(boxes + random.normal(0, 2, (people, 4)))))
    observer, _ = scenes.observer(zones=[scenes.MIDDLE_ZONE], lines=[scenes.MIDDLE_LINE])
    return microseconds(observer.update, calls)


def gating() -> float:
    gate, frame = MotionGate(10), Frame.from_array(np.zeros((1080, 1920), np.uint8))
    calls = [(number / 30,) for number in range(900)]
    return microseconds(lambda seconds: gate.opens(brightness_rows(frame, SAMPLED_ROWS), seconds), calls)


def main() -> None:
    for people in (1, 10, 100):
        print(f"tracks, a zone and a line, {people} people: {counting(people):.0f} us a frame")
    print(f"motion gate, 1080p on the host: {gating():.0f} us a frame")
    for fps in (30, 10):
        crowds = [scenes.crowd(seed, 16, fps, dropped=0)[0] for seed in range(10)]
        for name, ids in (("gridsight", scenes.our_ids), ("ByteTrack", lambda s, f=fps: scenes.bytetrack_ids(s, f))):
            changes, named = np.transpose([scenes.switches(shots, ids(shots)) for shots in crowds])
            print(f"{name}, {fps} frames/s: {changes.sum():.0f} id switches, {named.mean():.1%} of boxes with an id")


if __name__ == "__main__":
    main()
