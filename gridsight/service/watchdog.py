"""Notices what only a new process can mend: a device that has failed for good, and work that hangs."""

from __future__ import annotations

import faulthandler
import math
import signal
import time

from gridsight.pipeline.batcher import open_batchers

_LONGEST_STEP_SECONDS = 1
_ALARM_MARGIN_SECONDS = 5


class Watchdog:
    """The event loop calls `look` several times a second."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._looked = time.monotonic()
        self._ages: dict[object, float] = {}
        faulthandler.register(signal.SIGALRM, chain=True)

    def look(self) -> str | None:
        """What is wrong, if anything."""
        # A call that hangs with the interpreter lock stops the loop too. The kernel then ends the process.
        signal.alarm(math.ceil(self._timeout) + _ALARM_MARGIN_SECONDS)
        now = time.monotonic()
        # Time for which the whole process stood still is no batch's fault.
        step, self._looked = min(now - self._looked, _LONGEST_STEP_SECONDS), now
        before, self._ages = self._ages, {}
        for batcher in tuple(open_batchers):
            if batcher.fault:
                return batcher.fault
            for run in tuple(batcher.runs):
                self._ages[run] = age = before.get(run, -step) + step
                if age > self._timeout:
                    return f"the model {batcher.model.name} has hung for {self._timeout:g} s (the setting hang_timeout)"
        return None
