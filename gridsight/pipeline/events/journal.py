"""The thread that stores the cameras' events, and the receivers that it wakes."""

from __future__ import annotations

import errno
import logging
import os
import sqlite3
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from gridsight.core.errors import SettingsError
from gridsight.core.files import state_dir
from gridsight.pipeline.camera import Camera
from gridsight.pipeline.events.inbox import Inbox
from gridsight.pipeline.events.receiver import Receiver
from gridsight.pipeline.events.store import Store
from gridsight.settings.events import EventSettings

log = logging.getLogger(__name__)

# A lone event is written at once. After a write, others gather for a moment, which spares an SD card.
_GATHER_SECONDS, _IDLE_SECONDS, _RETRY_SECONDS = 0.1, 1, 1
_DRAW_SECONDS, _LAST_DELIVERY_SECONDS = 0.2, 0.4
_NEARLY_FULL_BYTES = 2 << 20


def database_path(shard: int) -> Path:
    return state_dir() / ("events.db" if shard == 1 else f"events-{shard}.db")


class Journal:
    """Leave it after the cameras have stopped, as that ends their tracks."""

    def __init__(self, path: Path, settings: EventSettings) -> None:
        self.store = Store(path, settings)
        self.inbox = Inbox(settings.snapshot_size)
        self.error: str | None = None
        self._receivers = [Receiver(each, self.store) for each in settings.receivers]
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="event-writer", daemon=True)
        self._reported_drops = 0

    def __enter__(self) -> Journal:
        # A failing disk must not keep the cameras from starting: the thread reports it, and tries again.
        try:
            self.store.write([])  # the places of new receivers
        except (OSError, sqlite3.Error) as fault:
            self._fail(fault)
        self._thread.start()
        for receiver in self._receivers:
            receiver.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        self.inbox.filled.set()
        self._thread.join()

    def follow(self, camera: Camera) -> None:
        camera.subscribe_events(partial(self.inbox.put, camera.id))

    def status(self) -> dict[str, Any]:
        """JSON values, with no secret. It does not touch the disk."""
        return {
            "stored": self.store.newest + 1 - self.store.oldest,
            "bytes": self.store.size,
            "waiting": len(self.inbox),
            "dropped": self.inbox.dropped,
            "dropped_snapshots": self.inbox.dropped_snapshots,
            "error": self.error,
            "receivers": [receiver.status() for receiver in self._receivers],
        }

    def _run(self) -> None:
        while not self._closing.is_set():
            self.inbox.filled.clear()
            self.inbox.draw(_DRAW_SECONDS)
            before = len(self.inbox.batch())
            if self._write():
                continue
            if self.error:
                self._closing.wait(_RETRY_SECONDS)
            elif before:
                self._closing.wait(_GATHER_SECONDS)
            elif not self.inbox and not self._closing.is_set():
                self.inbox.filled.wait(_IDLE_SECONDS)
        self._finish()

    def _write(self) -> bool:
        """Returns whether more is ready to be done."""
        batch = self.inbox.batch()
        try:
            more = self.store.write(batch)
            self.inbox.remove(len(batch))
            more = more or self.store.shrink()
        except (OSError, sqlite3.Error, SettingsError) as fault:
            self.store.make_room()
            self._fail(fault)
            return False
        if self.error:
            log.info("events: %s is being written again", self.store.path)
        self.error = None
        if self.inbox.dropped > self._reported_drops and not batch:
            log.error("events: %d were dropped while the disk was behind", self.inbox.dropped - self._reported_drops)
            self._reported_drops = self.inbox.dropped
        for receiver in self._receivers if batch else ():
            receiver.wake()
        return more or bool(self.inbox.batch())

    def _fail(self, fault: Exception) -> None:
        error = f"{self.store.path} cannot be written: {_cause(fault, self.store.path.parent)}"
        if not self.error:
            log.error("events: %s", error)
        self.error = error

    def _finish(self) -> None:
        self.inbox.draw(_DRAW_SECONDS, give_up=True)
        while self._write() and self.inbox:
            pass
        if self.inbox:
            log.error("events: %d could not be stored before the stop", len(self.inbox))
        deadline = time.monotonic() + _LAST_DELIVERY_SECONDS
        for receiver in self._receivers:
            receiver.stop()
        for receiver in self._receivers:
            receiver.join(deadline)
        if not self.error:
            self._write()  # their cursors
        self.store.close()


def _cause(fault: Exception, folder: Path) -> str:
    """SQLite often says only "disk I/O error" or "unable to open database file"."""
    if isinstance(fault, OSError) and fault.strerror:
        return fault.strerror
    with suppress(OSError):
        disk = os.statvfs(folder)
        if disk.f_flag & os.ST_RDONLY:
            return os.strerror(errno.EROFS)
        if disk.f_bavail * disk.f_frsize < _NEARLY_FULL_BYTES:
            return os.strerror(errno.ENOSPC)
    return str(fault)
