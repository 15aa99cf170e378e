"""Keeps a source's frames coming: the one place that retries."""

from __future__ import annotations

import logging
import random
import threading
import time
from typing import Callable, Literal

from gridsight.core.errors import GridsightError
from gridsight.core.frame import Frame
from gridsight.media.video.reader import Reader
from gridsight.settings.camera import VideoSettings

log = logging.getLogger(__name__)

State = Literal["connecting", "live", "retrying", "ended"]

FIRST_RETRY_SECONDS = 0.25
LAST_RETRY_SECONDS = 5.0
# A connection that has lasted this long starts the back-off afresh.
_STEADY_SECONDS = 10
STOP_SECONDS = 2.0
# A paced file that is further behind than this goes on from where it is.
_MAX_LATE_SECONDS = 0.25


class Feed:
    """Calls `deliver` with each frame, on its own thread, for ever. A file plays at its own pace, like a camera."""

    def __init__(
        self,
        settings: VideoSettings,
        deliver: Callable[[Frame], None],
        *,
        name: str,
        max_fps: float | None = None,
        loop: bool = False,
        gpu: int = 0,
        guarded: bool = False,
    ) -> None:
        self.state: State = "connecting"
        self.error: str | None = None
        self.retries = 0
        self._settings, self._deliver, self._name, self._loop = settings, deliver, name, loop
        self._gpu, self._guarded = gpu, guarded
        self._interval = 1 / max_fps if max_fps else 0.0
        self._due = 0.0
        self._index = 0
        self._skipped = 0
        self._last_decoder: str | None = None
        self._file_start: float | None = None
        self._reader: Reader | None = None
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def decoder(self) -> str | None:
        reader = self._reader
        return (reader.decoder if reader else None) or self._last_decoder

    @property
    def skipped(self) -> int:
        reader = self._reader
        return self._skipped + (reader.skipped if reader else 0)

    def start(self, opened: Reader | None = None) -> None:
        self._reader = opened
        self._thread = threading.Thread(target=self._run, name=f"video-{self._name}", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Returns at once."""
        self._stopped.set()
        # Else it and its owner would hold each other until a full garbage collection.
        self._deliver = lambda frame: None
        reader = self._reader
        if reader:
            reader.interrupt()

    def join(self, deadline: float | None = None) -> None:
        """Waits briefly. A thread in a call that cannot be interrupted, such as a name's look-up, ends after it."""
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(STOP_SECONDS if deadline is None else max(0, deadline - time.monotonic()))

    def _run(self) -> None:
        pause = FIRST_RETRY_SECONDS
        while not self._stopped.is_set():
            began = time.monotonic()
            try:
                self._attempt()
                if not self._loop:
                    break
                continue
            except Exception as error:
                if self._stopped.is_set():
                    break
                self._report(error)
            played_file = self._file_start is not None
            if played_file and not self._loop:
                break
            lasted = time.monotonic() - began
            if self.state == "live" and lasted > _STEADY_SECONDS:
                pause = FIRST_RETRY_SECONDS
            self.state = "retrying"
            self.retries += 1
            # An attempt that timed out has waited already. Jitter keeps a recorder's cameras from returning at once.
            self._stopped.wait(max(pause - lasted, FIRST_RETRY_SECONDS) * random.uniform(0.8, 1))
            pause = min(2 * pause, LAST_RETRY_SECONDS)
        self.state = "ended"

    def _attempt(self) -> None:
        opened = self._reader
        self._reader = reader = opened or Reader(self._settings, gpu=self._gpu, guarded=self._guarded)
        self._file_start = None
        try:
            if self._stopped.is_set():
                return
            if not opened:
                reader.open()
            for frame in reader.frames(self._admit if reader.timing.live else self._admit_when_due, self._index):
                if self.state != "live":
                    log.info("%s is live: %dx%d, decoder %s", self._name, frame.width, frame.height, reader.decoder)
                    self.state, self.error = "live", None
                self._deliver(frame)
            # A file's last frame is shown for its time too.
            self._stopped.wait(float(1 / (reader.timing.rate or 25)))
        finally:
            self._reader, self._last_decoder = None, reader.decoder or self._last_decoder
            self._skipped += reader.skipped
            reader.close()

    def _admit(self, _: float) -> bool:
        self._index += 1
        if not self._interval:
            return True
        now = time.monotonic()
        # A little early will do, or a limit at the camera's own rate would lose frames to jitter.
        if now < self._due - self._interval / 4:
            return False
        self._due = (self._due if now - self._due < self._interval else now) + self._interval
        return True

    def _admit_when_due(self, moment: float) -> bool:
        now = time.monotonic()
        if self._file_start is None or now - self._file_start - moment > _MAX_LATE_SECONDS:
            self._file_start = now - moment
        return not self._stopped.wait(self._file_start + moment - now) and self._admit(moment)

    def _report(self, error: Exception) -> None:
        expected = isinstance(error, GridsightError)
        reason = str(error) if expected else f"internal error: {type(error).__name__}"
        if reason != self.error:
            log.warning("%s: %s", self._name, reason, exc_info=not expected)
        self.error = reason
