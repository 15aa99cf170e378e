"""The database's file: its format, and how one is made, from nothing or from a damaged one."""

from __future__ import annotations

import shutil
import sqlite3
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Collection, Iterator

import orjson

from gridsight.core.errors import SettingsError
from gridsight.core.files import damaged_path, sync

VERSION = 1
# AUTOINCREMENT: a number is not used again when its row is gone. Pictures lie apart, so that searches do not read them.
# The file is of no use until it is whole, so it needs no journal.
_SCHEMA = f"""
PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
CREATE TABLE events (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, clock REAL NOT NULL, wall REAL NOT NULL,
    camera TEXT NOT NULL, kind TEXT NOT NULL, label TEXT, zone TEXT, line TEXT, track_id INTEGER, record TEXT NOT NULL
);
CREATE INDEX events_by_camera ON events (camera);
CREATE TABLE snapshots (sequence INTEGER PRIMARY KEY REFERENCES events ON DELETE CASCADE, jpeg BLOB NOT NULL);
CREATE TABLE receivers (name TEXT PRIMARY KEY, cursor INTEGER NOT NULL, lost INTEGER NOT NULL);
CREATE TABLE identity AS SELECT lower(hex(randomblob(16))) AS id;
PRAGMA user_version = {VERSION};
"""
INSERT_EVENT = "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_PRAGMAS = """
PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;
PRAGMA journal_size_limit = 4194304; PRAGMA secure_delete = FAST; PRAGMA temp_store = MEMORY;
"""
_SMALLEST_EVENT_BYTES = 100
# SQLite opens a file's log by name, at the first read. With another file's, it would crash that one's writer.
_names = threading.Lock()


@contextmanager
def open_reader(path: Path) -> Iterator[sqlite3.Connection]:
    """For any thread."""
    with ExitStack() as opened:
        with _names:
            reader = opened.enter_context(_connect_to_read(path))
            reader.execute("PRAGMA schema_version").fetchall()
        yield reader


def open_writer(path: Path) -> sqlite3.Connection:
    """Makes the file if there is none. The caller holds its lock."""
    _finish_replacing(path)
    if _is_empty(path):
        with _replacing(path):
            pass
    path.chmod(0o600)  # SQLite's other files follow it
    writer = sqlite3.connect(path, check_same_thread=False)
    writer.executescript(_PRAGMAS)
    return writer


def is_damage(fault: Exception) -> bool:
    """A full, failing or busy disk raises subclasses."""
    return type(fault) is sqlite3.DatabaseError


def parse_record(record: bytes) -> dict[str, Any]:
    """SQLite has no checksums, so it does not notice damage inside a value."""
    try:
        return dict(orjson.loads(record))
    except (ValueError, TypeError):
        raise sqlite3.DatabaseError("an event is garbled") from None


def mend(path: Path, receivers: Collection[str]) -> None:
    """Keeps the damaged file aside, and puts one with what can still be read in its place."""
    _beside(damaged_path(path), "-wal").unlink(missing_ok=True)
    with _replacing(path) as new, _connect_to_read(path) as old:
        _rescue(old, new, path, receivers)


def _connect_to_read(path: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True))


def _is_empty(path: Path) -> bool:
    if not path.exists() or not path.stat().st_size:
        return True
    with open_reader(path) as reader:
        [(version, tables)] = reader.execute("SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version")
    if version != VERSION and (version or tables):
        raise SettingsError(
            f"{path} has format version {version}, not {VERSION}; upgrade gridsight, or move the file away"
        )
    return not version


@contextmanager
def _replacing(path: Path) -> Iterator[sqlite3.Connection]:
    """An empty database, which gets the name `path` only when it is whole."""
    partial = _beside(path, ".partial")
    partial.unlink(missing_ok=True)
    try:
        partial.touch(0o600)
        with closing(sqlite3.connect(partial)) as new:
            new.executescript(_SCHEMA)
            with new:
                yield new
            new.executescript("PRAGMA journal_mode = WAL")
        sync(partial)
        partial.replace(_beside(path, ".new"))
    finally:
        partial.unlink(missing_ok=True)
    _finish_replacing(path)


def _finish_replacing(path: Path) -> None:
    """Each step may be done again after a kill."""
    if not _beside(path, ".new").exists():
        return
    with _names:
        if path.exists() and path.stat().st_size:
            with suppress(FileNotFoundError):
                _beside(path, "-wal").replace(_beside(damaged_path(path), "-wal"))
            path.replace(damaged_path(path))
        for suffix in ("-wal", "-shm", "-journal"):  # SQLite would apply them to the new file
            _beside(path, suffix).unlink(missing_ok=True)
        sync(path.parent)
        _beside(path, ".new").replace(path)
    sync(path.parent)


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def _rescue(old: sqlite3.Connection, new: sqlite3.Connection, path: Path, receivers: Collection[str]) -> None:
    """Newest first, into at most half of the disk's free space."""
    _readable(old, "PRAGMA writable_schema = ON")  # or a file that is cut short is refused as a whole
    room = shutil.disk_usage(path.parent).free // 2
    size = sum(file.stat().st_size for file in (path, _beside(path, "-wal")) if file.exists())
    for event in _readable_events(old, size // _SMALLEST_EVENT_BYTES):
        snapshots = _readable(old, "SELECT * FROM snapshots WHERE sequence = ? AND typeof(jpeg) = 'blob'", event[0])
        room -= len(event[-1]) + sum(len(jpeg) for _, jpeg in snapshots)
        if room < 0:
            break
        with suppress(sqlite3.IntegrityError):
            new.execute(INSERT_EVENT, event)
            new.executemany("INSERT INTO snapshots VALUES (?, ?)", snapshots)
    # A receiver whose place is gone gets all again.
    places = {name: (cursor, lost) for name, cursor, lost in _readable(old, "SELECT * FROM receivers")}
    [(newest,)] = new.execute("SELECT ifnull(max(sequence), 0) FROM events")
    for name in receivers:
        cursor, lost = places.get(name, (0, 0))
        new.execute("INSERT INTO receivers VALUES (?, min(?, ?), ?)", [name, cursor, newest, lost])


def _readable_events(old: sqlite3.Connection, most: int) -> Iterator[tuple[Any, ...]]:
    """One by one, as a scan would end at the first bad page."""
    ends = _readable(old, "SELECT max(sequence) FROM events") or _readable(old, "SELECT max(seq) FROM sqlite_sequence")
    newest = (ends[0][0] or 0) if ends else most
    for sequence in range(newest, max(0, newest - most), -1):
        for event in _readable(old, "SELECT * FROM events WHERE sequence = ?", sequence):
            with suppress(sqlite3.DatabaseError):
                parse_record(event[-1])
                yield event


def _readable(old: sqlite3.Connection, query: str, *values: Any) -> list[Any]:
    try:
        return old.execute(query, values).fetchall()
    except sqlite3.DatabaseError:
        return []
