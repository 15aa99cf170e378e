"""Reads a COCO-format folder, and splits off the photos that training never sees."""

from __future__ import annotations

import argparse
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

_HELD_OUT_SHARE = 0.1


class DataError(Exception):
    """The folder cannot be used; the message says why."""


@dataclass(frozen=True, eq=False)
class Example:
    path: Path
    size: tuple[int, int]
    boxes: NDArray[np.float32]
    """(n, 4): x1, y1, x2, y2."""
    class_id: NDArray[np.int64]
    crowd: NDArray[np.bool_]
    labelled: NDArray[np.bool_]
    """By class: whether what has no box is known to be background."""

    def read(self) -> NDArray[Any]:
        """The upright photo, as RGB."""
        pixels = cv2.imread(str(self.path))
        if pixels is None:
            raise DataError(f"{self.path} is not a readable photo")
        if pixels.shape[1::-1] != self.size:
            raise DataError(f"{self.path} is {pixels.shape[1::-1]} upright, but was annotated at {self.size}")
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


@dataclass(frozen=True)
class Dataset:
    labels: list[str]
    training: list[Example]
    held_out: list[Example]


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="a folder with annotations.json and images/")
    parser.add_argument(
        "--part-of",
        nargs=2,
        action="append",
        default=[],
        metavar=("PART", "WHOLE"),
        help="a photo that is labelled for WHOLE and has none has no PART either",
    )


def read_dataset(folder: Path, parts: Sequence[Sequence[str]] = ()) -> Dataset:
    path = folder / "annotations.json"
    try:
        labels, examples = _parse(json.loads(path.read_bytes()), folder / "images", parts)
    except KeyError as error:
        raise DataError(f"{path} lacks the key, id or class {error}") from None
    except (OSError, TypeError, ValueError) as error:
        raise DataError(f"cannot read {path}: {error}") from None
    # Seeded by name, so that a photo stays on its side when others are added.
    held_out = {example for example in examples if random.Random(example.path.name).random() < _HELD_OUT_SHARE}
    training = [example for example in examples if example not in held_out]
    if not held_out or not any(len(example.boxes) for example in training):
        raise DataError(f"{path} has too few photos with boxes to train on some and hold others out")
    return Dataset(labels, training, [example for example in examples if example in held_out])


def _parse(coco: Any, images: Path, parts: Sequence[Sequence[str]]) -> tuple[list[str], list[Example]]:
    categories = sorted(coco["categories"], key=lambda category: category["id"])
    labels = [category["name"] for category in categories]
    by_id = {category["id"]: index for index, category in enumerate(categories)}
    by_name = {label.casefold(): index for index, label in enumerate(labels)}
    annotations: dict[Any, list[Any]] = {image["id"]: [] for image in coco["images"]}
    for annotation in coco["annotations"]:
        annotations[annotation["image_id"]].append(annotation)

    examples = []
    for image in coco["images"]:
        path, own = images / image["file_name"], annotations[image["id"]]
        if not path.is_file():
            raise DataError(f"{path} is annotated, but missing")
        boxes = np.array([annotation["bbox"] for annotation in own], np.float32).reshape(len(own), 4)
        if not np.isfinite(boxes).all() or (boxes[:, 2:] < 0).any():
            raise DataError(f"a bbox of {path.name} is not x, y, width, height")
        boxes[:, 2:] += boxes[:, :2]
        class_id = np.array([by_id[annotation["category_id"]] for annotation in own], np.int64)
        crowd = np.array([annotation.get("iscrowd", 0) for annotation in own], bool)
        labelled = np.zeros(len(labels), bool)
        labelled[[by_name[label.casefold()] for label in image.get("labelled", labels)]] = True
        for names in parts:
            part, whole = (by_name[name.casefold()] for name in names)
            labelled[part] |= labelled[whole] and whole not in class_id
        examples.append(Example(path, (image["width"], image["height"]), boxes, class_id, crowd, labelled))
    return labels, examples
