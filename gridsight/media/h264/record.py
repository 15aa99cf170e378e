"""Recording as fragmented MP4 segments, under a bound on their size."""

from __future__ import annotations

import os
import re
import time
from collections import deque
from pathlib import Path
from typing import BinaryIO

from gridsight.core.files import make_folder, sync
from gridsight.media.h264.mux import TICKS, Muxer, Packet
from gridsight.settings.outputs import RecordSettings

# The number gives the order: a board with no battery starts in 1970 after each power cut.
_SEGMENT_NAME = re.compile(r"(\d{8,})_\d{8}T\d{6}Z\.gridsight\.mp4")
_FRAGMENTS = {"movflags": "frag_keyframe+empty_moov+default_base_moof", "frag_duration": "1000000"}
# Deleting the oldest segment should lose only a small part of what is kept.
_FEWEST_SEGMENTS = 5


class _Pending:
    """What the muxer has written. It cannot seek, so no byte on the disk is ever revised."""

    def __init__(self) -> None:
        self.data = bytearray()

    def write(self, data: bytes) -> int:
        self.data += data
        return len(data)


class Recorder:
    """Writes whole fragments of about a second, so a segment plays whenever the process is killed."""

    def __init__(self, settings: RecordSettings, camera: str) -> None:
        self._folder = settings.directory / camera
        self._longest = settings.segment_seconds * TICKS
        self._bound = int(settings.max_mb * 1e6)
        self._finished: deque[tuple[Path, int]] | None = None
        self._used = self._number = self._size = self._first_ticks = self._last_ticks = 0
        self._pending = _Pending()
        self._muxer: Muxer | None = None
        self._file: BinaryIO | None = None
        self._torn = False
        """A fragment was lost. What follows would lack that one, or even the header, so the segment ends."""

    def write(self, packet: Packet) -> None:
        if self._muxer and packet.key and self._is_full(packet):
            self._finish()
        if self._muxer is None:
            self._start(packet)
        assert self._muxer
        before = len(self._pending.data)
        self._muxer.write(packet, packet.ticks - self._last_ticks)
        self._last_ticks = packet.ticks
        if len(self._pending.data) > before:
            self._store()

    def interrupt(self) -> None:
        try:
            self._finish()
        finally:
            self._finished = None  # after a fault the folder may be another disk's

    close = interrupt

    def _is_full(self, packet: Packet) -> bool:
        return packet.ticks - self._first_ticks >= self._longest or self._size >= self._bound / _FEWEST_SEGMENTS

    def _start(self, first: Packet) -> None:
        make_folder(self._folder)
        if self._finished is None:
            self._take_stock()
        self._number += 1
        self._path = self._folder / f"{self._number:08}_{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}.gridsight.mp4"
        self._first_ticks = self._last_ticks = first.ticks
        self._size, self._torn = 0, False
        self._pending = _Pending()
        self._muxer = Muxer(self._pending, "mp4", first, flush_packets="1", **_FRAGMENTS)

    def _take_stock(self) -> None:
        names = ((_SEGMENT_NAME.fullmatch(path.name), path) for path in self._folder.iterdir())
        own = sorted((int(name[1]), path) for name, path in names if name and path.is_file())
        finished: deque[tuple[Path, int]] = deque()
        for _, path in own:
            if size := path.stat().st_size:
                finished.append((path, size))
            else:  # a kill or a power cut came before its first fragment was on the disk
                path.unlink()
        self._finished, self._used = finished, sum(size for _, size in finished)
        self._number = own[-1][0] if own else 0

    def _store(self) -> None:
        data, self._pending.data = self._pending.data, bytearray()
        self._torn = True
        while self._finished and self._used + len(data) > self._bound:
            oldest, size = self._finished.popleft()
            oldest.unlink(missing_ok=True)
            self._used -= size
        if self._used + len(data) > self._bound:
            raise OSError("two seconds of video do not fit in max_mb; raise it, or lower bitrate_kbps")
        # Made only now, as a header with no picture would not play.
        self._file = self._file or self._path.open("xb", buffering=0)
        try:
            written = 0
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError:
            self._file.truncate(self._size)
            raise
        self._torn = False
        self._size += len(data)
        self._used += len(data)

    def _finish(self) -> None:
        muxer, self._muxer = self._muxer, None
        try:
            if muxer:
                muxer.close()
                if not self._torn:
                    self._store()
            if self._file:
                assert self._finished is not None
                os.fsync(self._file.fileno())
                sync(self._folder)
                self._finished.append((self._path, self._size))
        finally:
            file, self._file = self._file, None
            if file:
                with file:
                    if not self._size:  # or each try on a full disk would leave an empty file
                        self._path.unlink(missing_ok=True)
