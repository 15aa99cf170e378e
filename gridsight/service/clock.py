"""Keeps timed waits right when the wall clock is set back.

Before Python 3.11, the timeout of a lock, an event or a queue is a moment on the wall clock. Set that back by an hour,
and each thread that is waiting sleeps for an hour more. A signal makes Python work out the time that is left afresh.
"""

from __future__ import annotations

import ctypes
import logging
import os
import signal
import threading
import time

log = logging.getLogger(__name__)

_LOOK_SECONDS, _NUDGED_STEP_SECONDS, _LOGGED_STEP_SECONDS = 0.5, 0.5, 2
# Nothing else uses it, and by default it is ignored.
_NUDGE = signal.SIGURG


def watch_clock() -> None:
    """Call it once, on the main thread."""
    signal.signal(_NUDGE, lambda *_: None)
    signal.siginterrupt(_NUDGE, False)  # reads and writes carry on
    threading.Thread(target=_watch, args=[_offset()], name="clock-watcher", daemon=True).start()


def _offset() -> float:
    return time.time() - time.monotonic()


def _watch(offset: float) -> None:
    while True:
        time.sleep(_LOOK_SECONDS)  # unlike a wait, it follows the steady clock
        step = _offset() - offset
        offset += step
        if step < -_NUDGED_STEP_SECONDS:
            for thread in threading.enumerate():
                # Not `signal.pthread_kill`, which may crash on a thread that has ended.
                ctypes.CDLL(None).tgkill(os.getpid(), thread.native_id or 0, _NUDGE)
        if abs(step) > _LOGGED_STEP_SECONDS:
            log.info("the clock was set %s by %.0f s", "back" if step < 0 else "forward", abs(step))
