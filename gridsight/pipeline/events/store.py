"""The database of events, and of how far each receiver has come."""

from __future__ import annotations

import logging
import sqlite3
import time
import uuid
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Collection, Iterator, Mapping, NamedTuple, Sequence

import orjson
from filelock import FileLock, Timeout

from gridsight.core.errors import SettingsError
from gridsight.core.files import damaged_path, make_folder
from gridsight.pipeline.events import database
from gridsight.settings.events import EventSettings, ReceiverSettings

log = logging.getLogger(__name__)

FILTERS = ("camera", "kind", "label", "zone", "line", "track_id")
# The rest of the file is room for the next write, which then moves no pages.
_FILL = 0.9
_PRUNED_AT_ONCE = 200
# A board starts with any time, and is given this long to learn the right one.
_SETTLING_SECONDS = 3600
# An event that seems older by more than this is taken for one from a clock that was not set.
_LONGEST_DOWNTIME = 365 * 86400
_WARNING_SECONDS = 60


class New(NamedTuple):
    record: dict[str, Any]
    wall: float
    jpeg: bytes | None = None


@dataclass
class Cursor:
    sequence: int
    """The receiver is done with every event up to this one."""
    lost: int
    """Events that were pruned before it had them."""


class Store:
    """One thread opens, writes and closes. Any may read, which never waits for a write."""

    def __init__(self, path: Path, settings: EventSettings) -> None:
        self.path, self._settings = path.absolute(), settings
        self._limit = settings.max_mb * (1 << 20)
        self.identity: str | None = None
        """Another one means that the sequence has begun again."""
        self.oldest, self.newest, self.size = 1, 0, 0
        self.cursors: dict[str, Cursor] = {}
        self._saved: list[tuple[str, int, int]] = []
        self._warned: dict[str, float] = {}
        self._clock_offset = self._opened_at = 0.0
        self._newest_at_opening = 0
        self._settled_offset: float | None = None
        self._damaged: set[str | None] = set()
        """By identity, as a reader may report on a file that has been replaced since."""
        self._opened = ExitStack()
        self._writer: sqlite3.Connection | None = None

    def open(self) -> sqlite3.Connection:
        """Raises `SettingsError` if the file is not ours to use, and `OSError` or `sqlite3.Error` if the disk fails."""
        if self._writer and self.path.exists() and self.identity not in self._damaged:
            return self._writer
        self.close()
        with ExitStack() as opened, self._noting_damage():
            make_folder(self.path.parent)
            try:
                opened.enter_context(FileLock(self.path.with_suffix(".lock"), 0, mode=0o600, thread_local=False))
            except Timeout:
                raise SettingsError(f"another process uses {self.path}; set GRIDSIGHT_STATE_DIR for one") from None
            if self.identity in self._damaged and self.path.exists():
                self._mend()
            writer = opened.enter_context(closing(database.open_writer(self.path)))
            self._resume(writer)
            self._writer, self._opened = writer, opened.pop_all()
        return writer

    def close(self) -> None:
        self._writer = None
        self._opened.close()

    def write(self, events: Sequence[New]) -> bool:
        """Adds them, prunes and saves the cursors: all or nothing. Returns whether there may be more to prune."""
        writer = self.open()
        with self._noting_damage(), writer:  # with nothing to do, nothing reaches the disk
            for event in events:
                self._insert(writer, event)
            most = _PRUNED_AT_ONCE + len(events)
            last_pruned = self._last_to_prune(writer, most)
            lost = {each.name: self._undelivered(writer, each, last_pruned) for each in self._settings.receivers}
            if last_pruned:
                writer.execute("DELETE FROM events WHERE sequence <= ?", [last_pruned])
            cursors = [(name, cursor.sequence, cursor.lost + lost[name]) for name, cursor in self.cursors.items()]
            if cursors != self._saved:
                writer.executemany("REPLACE INTO receivers VALUES (?, ?, ?)", cursors)
        self._saved = cursors
        for name, count in lost.items():
            self._count_loss(name, count)
        pruned = last_pruned + 1 - self.oldest
        # They are stored: an error from here would have them stored twice.
        with suppress(sqlite3.Error), self._noting_damage():
            self._measure(writer)
        return pruned >= most

    def make_room(self) -> None:
        """After a failed write: folds the log into the database, so that the log's space can serve again."""
        if self._writer:
            with suppress(sqlite3.Error):
                self._writer.executescript("PRAGMA wal_checkpoint(PASSIVE)")

    def shrink(self) -> bool:
        """Gives some free pages back if the file is over its limit. Returns whether there may be more."""
        writer = self.open()
        if self.size <= self._limit or not _number(writer, "PRAGMA freelist_count"):
            return False
        with self._noting_damage():
            writer.executescript("PRAGMA incremental_vacuum(512)")
        self._measure(writer)
        return True

    def find(
        self, among: Mapping[str, Collection[Any]], limit: int, oldest_first: bool = False, **bounds: float | None
    ) -> list[dict[str, Any]]:
        """`among` has the allowed values by filter. `bounds`: after, before (sequence); since, until (wall clock)."""
        where, values = _where(among, **bounds)
        order = "ASC" if oldest_first else "DESC"
        query = f"SELECT sequence, CAST(record AS BLOB) FROM events {where} ORDER BY sequence {order} LIMIT ?"
        with self._noting_damage():
            rows = self._read(query, *values, limit)
            return [{"sequence": sequence, **database.parse_record(record)} for sequence, record in rows]

    def pending(self, receiver: ReceiverSettings, after: int, until: int, limit: int) -> list[dict[str, Any]]:
        return self.find(_wanted_by(receiver), limit, oldest_first=True, after=after, before=until + 1)

    def snapshot(self, id: str) -> bytes | None:
        rows = self._read("SELECT jpeg FROM events JOIN snapshots USING (sequence) WHERE id = ?", id)
        return rows[0][0] if rows else None

    def _read(self, query: str, *values: Any) -> list[Any]:
        with self._noting_damage(), database.open_reader(self.path) as reader:
            return reader.execute(query, values).fetchall()

    @contextmanager
    def _noting_damage(self) -> Iterator[None]:
        """Any thread may come upon it. The writer's mends it."""
        identity = self.identity
        try:
            yield
        except sqlite3.Error as fault:
            if database.is_damage(fault):
                self._damaged.add(identity)
            raise

    def _mend(self) -> None:
        database.mend(self.path, [each.name for each in self._settings.receivers])
        self._damaged.discard(self.identity)
        log.error(
            "events: %s was damaged, and is kept as %s; what could be read is in a new file",
            self.path,
            damaged_path(self.path).name,
        )

    def _resume(self, writer: sqlite3.Connection) -> None:
        identity = writer.execute("SELECT id FROM identity").fetchone()[0]
        self._measure(writer)
        if identity == self.identity:
            return
        saved = {name: Cursor(sequence, lost) for name, sequence, lost in writer.execute("SELECT * FROM receivers")}
        self.cursors = {each.name: saved.get(each.name) or Cursor(self.newest, 0) for each in self._settings.receivers}
        last = _number(writer, "SELECT (SELECT clock FROM events ORDER BY sequence DESC LIMIT 1)")
        self._opened_at, self._newest_at_opening = time.monotonic(), self.newest
        self._clock_offset, self._settled_offset = last - self._opened_at, None
        self.identity, self._saved = identity, []

    def _clock(self) -> float:
        """Running time. Unlike the wall clock, it does not jump."""
        return time.monotonic() + self._clock_offset

    def _is_too_old(self, sequence: int, clock: float, wall: float) -> bool:
        """Only the wall clock knows how long a stop was. It is asked once, when it has had time to be set."""
        longest, now = 86400 * self._settings.max_days, time.monotonic()
        if self._clock() - clock > longest:
            return True
        if sequence > self._newest_at_opening or now - self._opened_at < _SETTLING_SECONDS:
            return False
        if self._settled_offset is None:
            self._settled_offset = time.time() - now
        return 0 < now + self._settled_offset - wall - longest < _LONGEST_DOWNTIME

    def _insert(self, writer: sqlite3.Connection, event: New) -> None:
        id = str(uuid.uuid4())
        record = {"id": id, **event.record, "snapshot": f"/v1/events/{id}/snapshot.jpg" if event.jpeg else None}
        values = None, id, self._clock(), event.wall, *map(record.get, FILTERS), orjson.dumps(record).decode()
        row = writer.execute(database.INSERT_EVENT, values)
        if event.jpeg:
            writer.execute("INSERT INTO snapshots VALUES (?, ?)", [row.lastrowid, event.jpeg])

    def _last_to_prune(self, writer: sqlite3.Connection, most: int) -> int:
        used = _number(writer, "PRAGMA page_count") - _number(writer, "PRAGMA freelist_count")
        excess = used * _number(writer, "PRAGMA page_size") - _FILL * self._limit
        last = 0
        query = """SELECT sequence, clock, wall, length(record) + ifnull(length(jpeg), 0)
            FROM events LEFT JOIN snapshots USING (sequence) ORDER BY sequence LIMIT ?"""
        with closing(writer.execute(query, [most])) as oldest:
            for sequence, clock, wall, size in oldest:
                if excess <= 0 and not self._is_too_old(sequence, clock, wall):
                    break
                last, excess = sequence, excess - size
        return last

    def _undelivered(self, writer: sqlite3.Connection, receiver: ReceiverSettings, last: int) -> int:
        after = self.cursors[receiver.name].sequence
        if last <= after:
            return 0
        where, values = _where(_wanted_by(receiver), after=after, before=last + 1)
        return _number(writer, f"SELECT count(*) FROM events {where}", *values)

    def _count_loss(self, name: str, count: int) -> None:
        self.cursors[name].lost += count
        if count and time.monotonic() >= self._warned.get(name, 0):
            self._warned[name] = time.monotonic() + _WARNING_SECONDS
            log.warning(
                "events: max_days or max_mb made it drop events that the receiver %s has not had (%d so far)",
                name,
                self.cursors[name].lost,
            )

    def _measure(self, writer: sqlite3.Connection) -> None:
        self.newest = _number(writer, "SELECT max(seq) FROM sqlite_sequence")
        self.oldest = _number(writer, "SELECT min(sequence) FROM events") or self.newest + 1
        self.size = _number(writer, "PRAGMA page_count") * _number(writer, "PRAGMA page_size")


def _number(connection: sqlite3.Connection, query: str, *values: Any) -> int:
    return connection.execute(query, values).fetchall()[0][0] or 0


def _wanted_by(receiver: ReceiverSettings) -> dict[str, Collection[Any]]:
    return {"kind": receiver.kinds, "camera": receiver.cameras}


def _where(among: Mapping[str, Collection[Any]], **bounds: float | None) -> tuple[str, list[Any]]:
    comparisons = {"after": "sequence > ?", "before": "sequence < ?", "since": "wall >= ?", "until": "wall < ?"}
    tests = {comparisons[name]: [bound] for name, bound in bounds.items() if bound is not None}
    for column in FILTERS:
        if allowed := among.get(column):
            tests[f"{column} IN ({', '.join('?' * len(allowed))})"] = list(allowed)
    return f"WHERE {' AND '.join(tests) or 1}", [value for values in tests.values() for value in values]
