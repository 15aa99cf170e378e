"""KITTI: a text file for each photo, with a line for each box."""

from __future__ import annotations

import logging
import math
import re
from pathlib import Path

from gridsight.core.errors import InputError
from gridsight.media.datasets.dataset import Dataset, LabelledBox, LabelledPhoto, read_text
from gridsight.media.photos import PHOTO_SUFFIXES

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def read_kitti(folder: Path, photo_folder: Path | None) -> Dataset:
    photo_folder = photo_folder or _subfolder(folder, "images", "image_2", "image")
    label_folder = _subfolder(folder, "labels", "label_2", "label")
    files = {path.stem: path for path in _files(label_folder) if path.suffix.lower() == ".txt"}
    photos: dict[str, LabelledPhoto] = {}
    for path in _files(photo_folder):
        if path.suffix.lower() not in PHOTO_SUFFIXES:
            continue
        if path.stem in photos:
            raise InputError(f"{path} and {photos[path.stem].path.name} would share one label file; remove one")
        if path.stem not in files:
            raise InputError(f"{path} has no {path.stem}.txt in {label_folder}; an empty one means no objects")
        photos[path.stem] = LabelledPhoto(path, read_kitti_file(files[path.stem]))
    unused = sorted(files.keys() - photos.keys())
    if photos and unused:
        log.warning("%d label file(s) have no photo and are not scored, such as %s", len(unused), files[unused[0]])
    labels = {box.label for photo in photos.values() for box in photo.boxes if box.label}
    return Dataset(sorted(labels), list(photos.values()))


def read_kitti_file(path: Path) -> list[LabelledBox]:
    lines = enumerate(read_text(path).splitlines(), 1)
    return [_read_line(line.split(), f"{path}, line {number}") for number, line in lines if line.strip()]


def _read_line(fields: list[str], origin: str) -> LabelledBox:
    # A label may hold spaces. A detector's output has its confidence as a 15th number.
    start = next((index for index, field in enumerate(fields) if index and _NUMBER.fullmatch(field)), len(fields))
    label, numbers = " ".join(fields[:start]), fields[start:]
    if len(numbers) not in (14, 15) or not all(map(_NUMBER.fullmatch, numbers)):
        raise InputError(
            f"{origin}: a KITTI line is a label and 14 or 15 numbers with spaces between them, such as "
            f"'car 0 0 0 x1 y1 x2 y2 0 0 0 0 0 0 0', not {' '.join(fields)[:120]!r}"
        )
    x1, y1, x2, y2 = map(float, numbers[3:7])
    if not (0 <= x2 - x1 < math.inf and 0 <= y2 - y1 < math.inf):
        raise InputError(f"{origin}: the box {' '.join(numbers[3:7])} must be left, top, right, bottom")
    ignored = label.lower() == "dontcare"
    return LabelledBox(None if ignored else label, (x1, y1, x2, y2), crowd=ignored)


def _subfolder(folder: Path, *names: str) -> Path:
    present = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}
    return next((present[name] for name in names if name in present), folder)


def _files(folder: Path) -> list[Path]:
    # macOS leaves a hidden "._" twin beside each file.
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
