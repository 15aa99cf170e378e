"""Signs of life during long steps that report no progress of their own."""

from __future__ import annotations

import logging
import sys
import threading
import time
from contextlib import contextmanager
from typing import Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

log = logging.getLogger(__name__)
_LOG_EVERY_SECONDS = 15


@contextmanager
def working(task: str) -> Iterator[None]:
    """A spinner on a terminal, and a log line now and then elsewhere."""
    started, done = time.monotonic(), threading.Event()

    def report() -> None:
        while not done.wait(_LOG_EVERY_SECONDS):
            log.info("%s: %.0f s so far", task, time.monotonic() - started)

    log.info("%s", task)
    if sys.stderr.isatty():
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            progress.add_task(task)
            yield
    else:
        threading.Thread(target=report, name="progress", daemon=True).start()
        try:
            yield
        finally:
            done.set()
    log.info("%s: done in %.0f s", task, time.monotonic() - started)
