"""COCO: one JSON file of photos, categories and boxes."""

from __future__ import annotations

from pathlib import Path
from typing import List, Optional, Tuple, Union

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from gridsight.core.errors import InputError
from gridsight.media.datasets.dataset import Dataset, LabelledBox, LabelledPhoto, read_text
from gridsight.settings.paths import is_file

Id = Union[int, str]


class _Image(BaseModel):
    id: Id
    file_name: str
    width: Optional[int] = None
    height: Optional[int] = None


class _Category(BaseModel):
    id: Id
    name: str


class _Annotation(BaseModel):
    image_id: Id
    category_id: Id
    bbox: Tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool = False


class _File(BaseModel):
    # An error for each of a million boxes would take gigabytes.
    images: List[_Image] = Field(fail_fast=True)
    categories: List[_Category] = Field(fail_fast=True)
    annotations: List[_Annotation] = Field(fail_fast=True)


def find_coco_files(folder: Path) -> list[Path]:
    files = sorted([*folder.glob("*.[jJ][sS][oO][nN]"), *folder.glob("annotations/*.[jJ][sS][oO][nN]")])
    return [file for file in files if b'"categories"' in file.read_bytes()]


def read_coco(path: Path, photo_folder: Path | None) -> Dataset:
    try:
        file = _File.model_validate_json(read_text(path))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its top"
        raise InputError(f"{path} is not a COCO file of boxes: at {place}: {first['msg']}") from None
    names = {str(category.id): category.name.strip() for category in file.categories}
    boxes: dict[str, list[LabelledBox]] = {str(image.id): [] for image in file.images}
    if len(names) < len(file.categories) or len(boxes) < len(file.images):
        raise InputError(f"{path}: two images, or two categories, have the same id")
    if any("\0" in image.file_name for image in file.images):
        raise InputError(f"{path}: an image's file_name holds a NUL character")
    for index, annotation in enumerate(file.annotations):
        image_id, category_id, (x, y, width, height) = annotation.image_id, annotation.category_id, annotation.bbox
        if str(image_id) not in boxes or str(category_id) not in names:
            raise InputError(f"{path}: annotations.{index}: there is no image {image_id} or no category {category_id}")
        if min(width, height) < 0:
            raise InputError(f"{path}: annotations.{index}: bbox must be x, y, width, height, with no negative size")
        box = LabelledBox(names[str(category_id)], (x, y, x + width, y + height), annotation.iscrowd)
        boxes[str(image_id)].append(box)

    # COCO breaks ties in confidence by the photos' ids.
    images = sorted(file.images, key=lambda image: (isinstance(image.id, str), image.id))
    files = [image.file_name.replace("\\", "/") for image in images]
    folder = photo_folder or _find_photos(path, files)
    photos = [
        LabelledPhoto(folder / name, boxes[str(i.id)], (i.width, i.height) if i.width and i.height else None)
        for name, i in zip(files, images)
    ]
    return Dataset(list(names.values()), photos)


def _find_photos(path: Path, files: list[str]) -> Path:
    split = path.stem.rpartition("_")[2]  # instances_val2017.json goes with val2017/
    here = path.absolute().parent
    for root in (here, here.parent):
        for folder in (root / "images" / split, root / split, root / "images", root / "data", root):
            if not files or any(is_file(folder / name) for name in files):
                return folder
    raise InputError(f"the photos of {path}, such as {files[0]}, are not near it; pass their folder as --images")
