"""Events on their way to the database. Putting one never waits for a disk, and the memory is bounded."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter, deque
from datetime import datetime, timezone

from gridsight.analytics.events import Event, Sighting
from gridsight.core.frame import Frame
from gridsight.media.draw import annotated_jpeg
from gridsight.pipeline.events.store import New

log = logging.getLogger(__name__)

MOST_EVENTS = 10_000
# Waiting to be drawn. The pixels are those of 16 frames of 1080p.
_MOST_SIGHTINGS, _MOST_PIXELS = 128, 16 * 1920 * 1080
# Waiting for the disk.
_MOST_JPEG_BYTES = 16 << 20
_BATCH_EVENTS, _BATCH_BYTES = 500, 1 << 20


class Inbox:
    """Any thread may `put`; the rest is for one. Under pressure snapshots give way first, then the newest events."""

    def __init__(self, snapshot_size: int | None) -> None:
        self.dropped = self.dropped_snapshots = 0
        self.filled = threading.Event()
        self._snapshot_size = snapshot_size
        self._lock = threading.Lock()
        self._undrawn: deque[tuple[New, Sighting | None]] = deque()
        self._frames: Counter[Frame] = Counter()
        self._drawn: deque[New] = deque()
        self._jpeg_bytes = 0
        self._logged_fault = False

    def __len__(self) -> int:
        return len(self._undrawn) + len(self._drawn)

    def put(self, camera: str, event: Event) -> None:
        wall = time.time()
        utc = datetime.fromtimestamp(wall, timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        new = New({"utc": utc, "camera": camera, **event.to_dict()}, wall)
        sighting = event.sighting if self._snapshot_size else None
        with self._lock:
            if len(self) >= MOST_EVENTS:
                self.dropped += 1
                return
            if sighting and not self._hold(sighting.frame):
                self.dropped_snapshots += 1
                sighting = None
            self._undrawn.append((new, sighting))
        self.filled.set()

    def draw(self, seconds: float, give_up: bool = False) -> None:
        """Turns frames into JPEGs for that long. With `give_up`, the remaining events go on without."""
        deadline = time.monotonic() + seconds
        previous: tuple[Sighting | None, bytes | None] = None, None
        while self._undrawn and ((in_time := time.monotonic() < deadline) or give_up):
            (new, sighting), jpeg = self._undrawn[0], None
            if sighting and in_time and self._jpeg_bytes < _MOST_JPEG_BYTES:
                jpeg = previous[1] if sighting is previous[0] else self._jpeg(sighting)
                previous = sighting, jpeg
                self._jpeg_bytes += len(jpeg or b"")
            with self._lock:
                self._drawn.append(new._replace(jpeg=jpeg))
                self._undrawn.popleft()
                if sighting:
                    self._frames -= Counter([sighting.frame])
                    self.dropped_snapshots += jpeg is None

    def batch(self) -> list[New]:
        """The oldest that are ready. They stay until `remove`."""
        batch: list[New] = []
        size = 0
        for new in self._drawn:
            if len(batch) == _BATCH_EVENTS or size >= _BATCH_BYTES:
                break
            batch.append(new)
            size += len(new.jpeg or b"")
        return batch

    def remove(self, count: int) -> None:
        for _ in range(count):
            self._jpeg_bytes -= len(self._drawn.popleft().jpeg or b"")

    def _hold(self, frame: Frame) -> bool:
        pixels = sum(each.width * each.height for each in {frame, *self._frames})
        if self._frames and (pixels > _MOST_PIXELS or sum(self._frames.values()) >= _MOST_SIGHTINGS):
            return False
        self._frames[frame] += 1
        return True

    def _jpeg(self, sighting: Sighting) -> bytes | None:
        try:
            return annotated_jpeg(sighting.frame, sighting.subject, self._snapshot_size)
        except Exception:
            if not self._logged_fault:
                log.exception("events: a snapshot could not be drawn")
            self._logged_fault = True
            return None
