"""Where gridsight keeps its files, and how it writes them."""

from __future__ import annotations

import fcntl
import hashlib
import os
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Iterator

import platformdirs

_PARTIAL_PREFIX, _PARTIAL_SUFFIX = ".gridsight-", ".partial"


def cache_dir() -> Path:
    """Engines, compiled kernels and downloads: all can be made again."""
    return Path(os.environ.get("GRIDSIGHT_CACHE_DIR") or platformdirs.user_cache_dir("gridsight"))


def state_dir() -> Path:
    """What users stored."""
    return Path(os.environ.get("GRIDSIGHT_STATE_DIR") or platformdirs.user_state_dir("gridsight"))


def damaged_path(path: Path) -> Path:
    """Where the last damaged `path` is kept. There is only one, or a failing card would be filled with them."""
    return path.with_name(f"{path.name}.damaged")


def sync(path: Path) -> None:
    """Makes a file's content, or the names in a folder, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """With its parents, so that they outlast a power cut."""
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        sync(each.parent)


def write_atomically(path: Path, content: bytes, mode: int = 0o600) -> None:
    """After a kill or a power cut, `path` holds the old content or the new."""
    try:
        make_folder(path.parent)
        _remove_abandoned(path.parent)
        with _partial_file(path.parent) as (partial, file):
            os.fchmod(file.fileno(), mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
        sync(path.parent)
    except OSError as error:  # which would name the partial file, or none
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_checked(path: Path, content: bytes) -> None:
    """For the cache: a memory card may lose even what was synced."""
    write_atomically(path, content, mode=0o644)
    write_atomically(path.with_suffix(".sha256"), _checksum_line(path, content), mode=0o644)


def read_checked(path: Path) -> bytes:
    """Empty unless the file is the very one that `write_checked` wrote under this name."""
    try:
        content = path.read_bytes()
        return content if path.with_suffix(".sha256").read_bytes() == _checksum_line(path, content) else b""
    except OSError:
        return b""


def _checksum_line(path: Path, content: bytes) -> bytes:
    return f"{hashlib.sha256(content).hexdigest()}  {path.name}\n".encode()


@contextmanager
def _partial_file(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """Its lock, which ends with the process, tells it from an abandoned one."""
    while True:
        descriptor, name = tempfile.mkstemp(_PARTIAL_SUFFIX, _PARTIAL_PREFIX, folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if Path(name).exists():  # or another writer removed it just before the lock
                    yield Path(name), file
                    return
        finally:
            Path(name).unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    for partial in folder.glob(f"{_PARTIAL_PREFIX}*{_PARTIAL_SUFFIX}"):
        with suppress(OSError), partial.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()
