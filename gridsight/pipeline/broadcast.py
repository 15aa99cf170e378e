"""One camera's annotated H.264: encoded once, then published and recorded."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

from gridsight.core.errors import DeviceError
from gridsight.media.draw import draw
from gridsight.media.h264.encoders import Encoder
from gridsight.media.h264.mux import Packet
from gridsight.media.h264.publish import Publisher
from gridsight.media.h264.record import Recorder
from gridsight.pipeline.camera import Camera
from gridsight.pipeline.detector import Result
from gridsight.pipeline.outlet import Outlet
from gridsight.settings.source import Source

log = logging.getLogger(__name__)
# In packets. A receiver's backlog is delay, while a memory card may pause for seconds and lose nothing.
_PUBLISH_BACKLOG, _RECORD_BACKLOG = 30, 600
_POLL_SECONDS, _RETRY_SECONDS, _END_SECONDS = 0.2, 2, 2


class Broadcast:
    """Ends when its camera does. When the encoder cannot keep up, the newest results win."""

    def __init__(self, camera: Camera) -> None:
        self._camera = camera
        self._settings = settings = camera.settings.outputs
        self._outlets: dict[str, Outlet] = {}
        if settings.publish:
            target = Source.parse(settings.publish)
            name = f"camera {camera.id}: publishing to {target}"
            self._outlets["publish"] = Outlet(name, Publisher(target.url()), _PUBLISH_BACKLOG)
        if settings.record:
            name = f"camera {camera.id}: recording in {settings.record.directory}"
            self._outlets["record"] = Outlet(name, Recorder(settings.record, camera.id), _RECORD_BACKLOG)
        self._encoder = Encoder(settings)
        self._description: str | None = None
        self._error: str | None = None
        self._encoded = self._dropped = 0
        # Two, as frames often arrive in pairs; no more, as each may hold a decoder's buffer.
        self._results: deque[tuple[Result, float]] = deque(maxlen=2)
        self._arrived = threading.Event()
        self._started = time.monotonic()
        self._thread = threading.Thread(target=self._run, name=f"camera {camera.id}: encoder", daemon=True)
        self._thread.start()
        camera.subscribe(self._offer)

    def status(self) -> dict[str, Any]:
        encoder = {"name": self._description, "frames": self._encoded, "dropped": self._dropped, "error": self._error}
        return {"encoder": encoder, **{name: outlet.status() for name, outlet in self._outlets.items()}}

    def join(self) -> None:
        """After the camera has stopped: waits a moment for the last segment."""
        self._thread.join(_END_SECONDS)

    def _offer(self, result: Result) -> None:
        if any(outlet.wanted for outlet in self._outlets.values()):
            self._dropped += len(self._results) == self._results.maxlen
            # Not the frame's own time: the wall clock may be set, and a looped file starts again.
            self._results.append((result, time.monotonic() - self._started))
            self._arrived.set()

    def _run(self) -> None:
        while self._camera.state != "ended" or self._results:
            self._arrived.wait(_POLL_SECONDS)
            self._arrived.clear()
            while self._results:
                try:
                    self._encode(*self._results.popleft())
                except Exception as error:
                    self._fail(error)
        self._close_encoder()
        for outlet in self._outlets.values():
            outlet.stop()
        for outlet in self._outlets.values():
            outlet.join(_END_SECONDS)

    def _encode(self, result: Result, seconds: float) -> None:
        key = any(outlet.wanted and outlet.needs_key for outlet in self._outlets.values())
        self._send(self._encoder.encode(draw(*result, self._settings.max_side), seconds, key))
        self._encoded, self._error = self._encoded + 1, None
        if self._encoder.description != self._description:
            self._description = self._encoder.description
            log.info("camera %s: encoding with %s", self._camera.id, self._description)

    def _send(self, packets: list[Packet]) -> None:
        for packet in packets:
            for outlet in self._outlets.values():
                outlet.offer(packet)

    def _fail(self, error: Exception) -> None:
        """Starts afresh, which also lets software take over from hardware that has stopped working."""
        if str(error) != self._error:
            log.error("camera %s: encoding fails, and will be tried again: %s", self._camera.id, error)
        self._error = str(error)
        self._close_encoder()
        self._encoder = Encoder(self._settings)
        for outlet in self._outlets.values():
            outlet.restart()
        time.sleep(_RETRY_SECONDS)

    def _close_encoder(self) -> None:
        with suppress(DeviceError):
            self._send(self._encoder.close())
