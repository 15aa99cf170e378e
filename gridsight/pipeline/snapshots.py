"""Cameras' newest results as annotated JPEGs."""

from __future__ import annotations

import secrets
import threading
from concurrent.futures import Future
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gridsight.core.threads import full_pool
from gridsight.engines.cpu import usable_cores
from gridsight.media.draw import annotated_jpeg
from gridsight.pipeline.camera import Camera
from gridsight.pipeline.detector import Result


class Snapshot(NamedTuple):
    frame: int
    tag: str
    """Differs for every picture, also across restarts."""
    jpeg: Future[bytes]


class Snapshots:
    """Viewers pull. So nothing is drawn for nobody or for a stalled viewer, and a frame is drawn once for each size."""

    def __init__(self) -> None:
        self.drawn = 0
        self._newest: WeakKeyDictionary[Camera, dict[int | None, Snapshot]] = WeakKeyDictionary()
        self._lock = threading.Lock()
        # Viewers leave half the cores to detection.
        self._painters = full_pool(max(1, usable_cores() // 2), "painter")

    def take(self, camera: Camera, max_side: int | None) -> Snapshot | None:
        """Returns at once; None before the first result. The future is shared, and cannot be cancelled."""
        result = camera.latest
        if result is None:
            return None
        if max_side and max_side >= max(result.frame.width, result.frame.height):
            max_side = None
        with self._lock:
            by_size = self._newest.setdefault(camera, {})
            known = by_size.get(max_side)
            # One that is under way serves later viewers too, which bounds the painters' queue.
            if known is None or (known.frame != result.frame.index and known.jpeg.done()):
                known = by_size[max_side] = Snapshot(result.frame.index, secrets.token_hex(8), Future())
                known.jpeg.set_running_or_notify_cancel()
                self._painters.submit(_paint, result, max_side, known.jpeg)
                self.drawn += 1
            return known

    def close(self) -> None:
        self._painters.shutdown()


def _paint(result: Result, max_side: int | None, jpeg: Future[bytes]) -> None:
    try:
        jpeg.set_result(annotated_jpeg(result.frame, result.detections, max_side))
    except Exception as error:
        jpeg.set_exception(error)
