"""What every format is read into."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from gridsight.core.errors import InputError


class LabelledBox(NamedTuple):
    label: str | None
    """None for a region in which no class is scored."""
    box: tuple[float, float, float, float]
    """x1, y1, x2, y2 in pixels of the upright photo."""
    crowd: bool = False


class LabelledPhoto(NamedTuple):
    path: Path
    boxes: list[LabelledBox]
    size: tuple[int, int] | None = None
    """Width and height, where the labels state them."""


class Dataset(NamedTuple):
    labels: list[str]
    photos: list[LabelledPhoto]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {path} as UTF-8 text: {error}") from None
