"""One camera's way from frames to results."""

from __future__ import annotations

import logging
import re
import threading
import time
from collections import deque
from concurrent.futures import Future
from typing import Any, Callable, NamedTuple

import numpy as np

from gridsight.core.detections import Detections
from gridsight.core.frame import Frame
from gridsight.core.job import Job
from gridsight.media.video.feed import Feed, State
from gridsight.pipeline.detector import Detector, Result
from gridsight.settings.camera import CameraSettings

log = logging.getLogger(__name__)

_RECENT_RESULTS = 300
_RATE_SECONDS = 5


class _Pending(NamedTuple):
    future: Future[Detections]
    frame: Frame
    arrival: float


class Camera:
    """Its thread decodes and submits; the batcher's threads publish the results. `guarded`: it came through the API."""

    def __init__(self, settings: CameraSettings, detector: Detector, guarded: bool = False) -> None:
        self.id, self.settings, self.detector = settings.id, settings, detector
        self.latest: Result | None = None
        self.frames = 0
        """Frames that have given a result."""
        self._dropped = 0
        self._failure: str | None = None
        self._logged_faults: set[type] = set()
        self._stopped = False
        self._source = str(settings.origin)
        self._pending: deque[_Pending] = deque()
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_RESULTS)
        self._subscribers: dict[object, Callable[[Result], None]] = {}
        # Reentrant, so that a subscriber may ask for the status.
        self._lock = threading.RLock()
        if settings.decoder == "auto" and detector.model.backend == "cpu":
            settings = settings.model_copy(update={"decoder": "software"})
        gpu = re.match(r"gpu(\d+)", detector.model.description["devices"][0])
        self._feed = Feed(
            settings,
            self._submit,
            name=f"camera {self.id}",
            max_fps=settings.max_fps,
            loop=settings.loop,
            gpu=int(gpu[1]) if gpu else 0,
            guarded=guarded,
        )

    @property
    def state(self) -> State:
        """`ended` is final: no result follows it."""
        state = self._feed.state
        return "ended" if self._stopped else "live" if state == "ended" and self._pending else state

    def start(self) -> None:
        self._feed.start()

    def stop(self) -> None:
        """Returns at once; no subscriber is called afterwards."""
        self._feed.stop()
        with self._lock:
            self._stopped, self.latest = True, None
            self._subscribers.clear()

    def close(self, deadline: float | None = None) -> None:
        """Stops, and waits a moment for the thread. `deadline` is by `time.monotonic`."""
        self.stop()
        self._feed.join(deadline)

    def subscribe(self, callback: Callable[[Result], None]) -> Callable[[], None]:
        """`callback` gets each result, in order, on a thread that runs the model: it must be quick.

        Returns the function that unsubscribes.
        """
        key = object()
        self._subscribers[key] = callback

        def unsubscribe() -> None:
            self._subscribers.pop(key, None)

        return unsubscribe

    def status(self) -> dict[str, Any]:
        """JSON values, with no secret."""
        state, latest, recent = self.state, self.latest, list(self._recent)
        now = time.monotonic()
        finished = [moment for moment, _ in recent if moment > now - _RATE_SECONDS]
        span = finished[-1] - finished[0] if finished and state == "live" else 0
        latencies = np.percentile([seconds for _, seconds in recent], (50, 99)) if recent else ()
        return {
            "id": self.id,
            "source": self._source,
            "model": self.detector.model.name,
            "state": state,
            "frames": self.frames,
            "dropped": self._dropped + self._feed.skipped,
            "retries": self._feed.retries,
            "error": self._feed.error or self._failure,
            "decoder": self._feed.decoder,
            "width": latest.frame.width if latest else None,
            "height": latest.frame.height if latest else None,
            "fps": round((len(finished) - 1) / span, 1) if span else 0.0,
            "latency_ms": {name: round(1000 * float(value), 1) for name, value in zip(("p50", "p99"), latencies)}
            or None,
        }

    def _submit(self, frame: Frame, arrival: float) -> None:
        future = self.detector.batcher.submit(Job(frame), slot=self)
        self._pending.append(_Pending(future, frame, arrival))
        future.add_done_callback(self._finished)

    def _finished(self, future: Future[Detections]) -> None:
        with self._lock:
            pending = self._pending
            if future.cancelled():
                # By the `submit` of its successor, which is not listed yet.
                pending.pop()
                self._dropped += 1
                return
            # A result that overtook an older one on another lane waits for it.
            while pending and pending[0].future.done() and not pending[0].future.cancelled():
                self._publish(pending[0])
                pending.popleft()

    def _publish(self, done: _Pending) -> None:
        if self._stopped:
            return
        error = done.future.exception()
        if error:
            self._dropped += 1
            failure = f"detection failed: {error}"
            if failure != self._failure:
                log.error("camera %s: %s", self.id, failure)
            self._failure = failure
            return
        now = time.monotonic()
        self._recent.append((now, now - done.arrival))
        self.latest = result = Result(done.frame, done.future.result())
        self.frames += 1
        self._failure = None
        for callback in tuple(self._subscribers.values()):
            try:
                callback(result)
            except Exception as fault:
                if type(fault) not in self._logged_faults:
                    self._logged_faults.add(type(fault))
                    log.exception("camera %s: a subscriber failed", self.id)
