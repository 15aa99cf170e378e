"""One camera's way from frames to results."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from concurrent.futures import Future
from typing import Any, Callable, NamedTuple, TypeVar

import numpy as np

from gridsight.analytics.events import Event
from gridsight.core.detections import Detections
from gridsight.core.errors import InputError, SettingsError
from gridsight.core.frame import Frame
from gridsight.media.video.feed import Feed, State
from gridsight.pipeline.analysis import Analysis, Started
from gridsight.pipeline.detector import Detector, Result
from gridsight.settings.analytics import Regions
from gridsight.settings.camera import CameraSettings

log = logging.getLogger(__name__)
T = TypeVar("T")

_RECENT_RESULTS = 300
_RATE_SECONDS = 5
# Frames that the gate lets wait for an earlier frame's result. Each holds a decoder's buffer.
_MOST_CARRIED_WAITING = 8


class _Pending(NamedTuple):
    started: Started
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
        self._listeners: dict[object, Callable[[Event], None]] = {}
        try:
            self._analysis = Analysis(detector, settings)
        except SettingsError as error:
            raise InputError(f"camera {self.id}: {error}") from None
        self._lost = False
        # Reentrant, so that a subscriber may ask for the status.
        self._lock = threading.RLock()
        self._feed = Feed(
            settings.model_copy(update={"decoder": detector.video_decoder(settings.decoder)}),
            self._submit,
            name=f"camera {self.id}",
            max_fps=settings.max_fps,
            loop=settings.loop,
            gpu=detector.gpu,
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
            self._analysis.end_tracks()
            self._stopped, self.latest = True, None
            self._subscribers.clear()
            self._listeners.clear()
            self._analysis.listen(None)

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

    def subscribe_events(self, callback: Callable[[Event], None]) -> Callable[[], None]:
        """As `subscribe`, for events."""
        key = object()

        def unsubscribe() -> None:
            with self._lock:
                self._listeners.pop(key, None)
                self._analysis.listen(self._announce if self._listeners else None)

        with self._lock:
            self._listeners[key] = callback
            self._analysis.listen(self._announce)
        return unsubscribe

    def set_regions(self, regions: Regions) -> None:
        settings = self.settings.with_regions(regions)
        with self._lock:
            self._analysis.set_regions(settings)
            self.settings = settings

    def watch(self) -> None:
        """Call it now and then. It notices what no frame tells: that the camera is lost, or its video is over."""
        if self._feed.state == "live":
            return
        with self._lock:
            if self._pending or self._stopped:
                return
            state = self._feed.state
            if state in ("retrying", "ended"):
                self._analysis.end_tracks()
            if state == "retrying" and not self._lost:
                self._lost = True
                self._announce(Event("camera_lost", time.time()))

    def status(self) -> dict[str, Any]:
        """JSON values, with no secret."""
        state, latest, recent = self.state, self.latest, list(self._recent)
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
            "fps": _rate([moment for moment, _ in recent]) if state == "live" else 0.0,
            "latency_ms": {name: round(1000 * float(value), 1) for name, value in zip(("p50", "p99"), latencies)}
            or None,
            **self._analysis.status(),
        }

    def _submit(self, frame: Frame) -> None:
        arrival = frame.arrival or time.monotonic()
        started = self._analysis.start(frame, slot=self)
        if not started.carried:
            self._pending.append(_Pending(started, arrival))
            started.future.add_done_callback(self._finished)
            return
        with self._lock:
            if len(self._pending) < _MOST_CARRIED_WAITING:
                self._pending.append(_Pending(started, arrival))
            else:
                self._dropped += 1
            self._finished(started.future)

    def _finished(self, future: Future[Detections]) -> None:
        with self._lock:
            pending = self._pending
            if future.cancelled():
                # By place, as the camera's thread may append meanwhile.
                for place in reversed(range(len(pending))):
                    if pending[place].started.future is future:
                        del pending[place]
                        self._dropped += 1
            # A result that overtook an older one on another lane waits for it.
            while pending and (oldest := pending[0].started.future).done() and not oldest.cancelled():
                self._publish(pending[0])
                pending.popleft()

    def _publish(self, done: _Pending) -> None:
        if self._stopped:
            return
        if self._lost:
            self._lost = False
            self._announce(Event("camera_back", time.time()))
        try:
            result = self._analysis.finish(done.started)
        except Exception as error:
            self._dropped += 1
            failure = f"detection failed: {error}"
            if failure != self._failure:
                log.error("camera %s: %s", self.id, failure)
            self._failure = failure
            return
        now = time.monotonic()
        self._recent.append((now, now - done.arrival))
        self.latest = result
        self.frames += 1
        self._failure = None
        self._call(self._subscribers, result)

    def _announce(self, event: Event) -> None:
        self._call(self._listeners, event)

    def _call(self, callbacks: dict[object, Callable[[T], None]], value: T) -> None:
        for callback in tuple(callbacks.values()):
            try:
                callback(value)
            except Exception as fault:
                if type(fault) not in self._logged_faults:
                    self._logged_faults.add(type(fault))
                    log.exception("camera %s: a subscriber failed", self.id)


def _rate(moments: list[float]) -> float:
    """Results a second, of late. A slow camera is judged by its last two."""
    now = time.monotonic()
    latest = [moment for moment in moments if moment > now - _RATE_SECONDS]
    if len(latest) < 2:
        latest = moments[-2:]
    if len(latest) < 2 or latest[-1] == latest[0]:
        return 0.0
    interval = (latest[-1] - latest[0]) / (len(latest) - 1)
    return 0.0 if now - latest[-1] > max(_RATE_SECONDS, 2 * interval) else float(f"{1 / interval:.3g}")
