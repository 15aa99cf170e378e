"""Where gridsight keeps its files, and how it writes them."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    """Engines, compiled kernels and downloads: all can be made again."""
    return Path(os.environ.get("GRIDSIGHT_CACHE_DIR") or platformdirs.user_cache_dir("gridsight"))


def state_dir() -> Path:
    """What users stored."""
    return Path(os.environ.get("GRIDSIGHT_STATE_DIR") or platformdirs.user_state_dir("gridsight"))


def write_atomically(path: Path, content: bytes, mode: int = 0o600) -> None:
    """After a kill or a power cut, `path` holds the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
