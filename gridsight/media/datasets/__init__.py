"""Labelled photos, in KITTI's or COCO's format."""

from __future__ import annotations

from pathlib import Path

from gridsight.core.errors import InputError
from gridsight.media.datasets.coco import find_coco_files, read_coco
from gridsight.media.datasets.dataset import Dataset
from gridsight.media.datasets.kitti import read_kitti


def read_dataset(path: Path, photos: Path | None = None) -> Dataset:
    """`path` is a COCO file, or a folder in either format. `photos` is their folder, if not in a usual place."""
    for given in filter(None, (path, photos)):
        if not given.exists():
            raise InputError(f"there is no {given}")
    files = find_coco_files(path) if path.is_dir() else [path]
    if len(files) > 1:
        raise InputError(f"{path} holds several COCO files; name one of {', '.join(map(str, files))}")
    dataset = read_coco(files[0], photos) if files else read_kitti(path, photos)
    if not dataset.photos:
        raise InputError(
            f"{path} holds no labelled photos; expected KITTI's images/ and labels/, or a COCO .json file. "
            "For photos kept elsewhere, pass --images"
        )
    return dataset
