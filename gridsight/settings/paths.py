"""Paths that a user's file names. Path's own methods raise for a name that is too long or may not be looked up."""

from __future__ import annotations

import os
from pathlib import Path


def is_file(path: Path | str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113


def exists(path: Path | str) -> bool:
    return os.path.exists(path)  # noqa: PTH110


def anchored(folder: Path, path: Path | str) -> Path:
    """As in a shell, the ~ of a user who does not exist is a plain name."""
    return folder / os.path.expanduser(path)  # noqa: PTH111
