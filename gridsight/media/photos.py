"""Photo files to frames."""

from __future__ import annotations

import io
import re
import struct
import time
import warnings
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Iterator

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from gridsight.core.errors import InputError, TooLargeError
from gridsight.core.frame import MAX_PIXELS, Frame, HostPlanes, JpegPixels, check_size

PHOTO_SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"})
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
_JPEG_END = b"\xff\xd9"
# YCbCr as 4:4:4, 4:2:2 and 4:2:0: each component's id and its horizontal and vertical sampling.
_USUAL_COMPONENTS = [[(1, *luma), (2, 1, 1), (3, 1, 1)] for luma in ((1, 1), (2, 1), (2, 2))]
_HARDWARE_SIDES = range(64, 16_385)
# A marker, its length and its count of components. Each scan, however short, costs a pass over the whole picture.
_JPEG_SCAN = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
_MAX_SCANS = 256
_USUAL_HEADER_READS, _HEADER_CPU_SECONDS = 200, 0.25
# EXIF orientation: whether to mirror left to right, and then how far to turn clockwise.
_ORIENTATIONS = {
    2: (True, 0),
    3: (False, 180),
    4: (True, 180),
    5: (True, 270),
    6: (False, 90),
    7: (True, 90),
    8: (False, 270),
}

# Pillow warns from 89 megapixels on, which is under our own limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def photos_in(folder: Path) -> list[Path]:
    """At any depth, by name. Hidden files and folders, such as macOS's `._` twins and thumbnails, are left out."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in PHOTO_SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and path.is_file()
    )


class _File(io.BytesIO):
    """Pillow searches a header byte by byte, which takes minutes where a large file is all zeros or scraps."""

    in_header = True
    _reads, _deadline = 0, 0.0

    def read(self, size: int | None = -1) -> bytes:
        if self.in_header:
            self._reads += 1
            if self._reads == _USUAL_HEADER_READS:
                self._deadline = time.thread_time() + _HEADER_CPU_SECONDS
            elif self._deadline and time.thread_time() > self._deadline:
                raise InputError("the image is damaged: its header does not end")
        return super().read(size)


class Photo:
    """An image file whose header has been read and checked, but whose pixels cost nothing yet."""

    def __init__(self, data: bytes) -> None:
        if not data:
            raise InputError("the image is empty (0 bytes)")
        self.data, file = data, _File(data)
        with _explained(data):
            self._image = Image.open(file, formats=_FORMATS)
        file.in_header = False
        self.stored_width, self.stored_height = self._image.size
        check_size(self.stored_width, self.stored_height)
        self.is_plain_jpeg = self._image.format in ("JPEG", "MPO") and self._image.mode in ("RGB", "L")
        self.is_progressive = bool(self._image.info.get("progressive"))

    @classmethod
    def read(cls, path: Path) -> Photo:
        try:
            return cls(path.read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None

    @property
    def decoding_bytes(self) -> int:
        """About the most memory that `decode` needs at one time."""
        per_pixel = 3 if self.is_plain_jpeg and not self.is_progressive else 12
        return per_pixel * self.stored_width * self.stored_height

    @property
    def orientation(self) -> tuple[bool, int]:
        """Whether the stored pixels are mirrored, and the clockwise turn that then makes them upright."""
        if self.is_plain_jpeg and "exif" not in self._image.info:
            return False, 0
        try:
            return _ORIENTATIONS.get(self._image.getexif().get(ExifTags.Base.Orientation, 1), (False, 0))
        except (SyntaxError, struct.error):  # viewers show a photo with damaged EXIF as it is stored
            return False, 0

    def compressed(self) -> Frame | None:
        """A frame that is left for the GPU to decode, if this is the common kind of JPEG that its hardware takes."""
        image: Any = self._image
        if not self.is_plain_jpeg or self.is_progressive or not self.data.endswith(_JPEG_END):
            return None
        components = [component[:3] for component in image.layer]
        mirrored, rotation = self.orientation
        usual = components in _USUAL_COMPONENTS and image.info.get("adobe_transform", 1) == 1
        if mirrored or not usual or not all(side in _HARDWARE_SIDES for side in image.size):
            return None
        pixels = JpegPixels(self.data, partial(_decode_to_bgr, self.data))
        return Frame(pixels, "bgr", self.stored_width, self.stored_height, rotation=rotation)

    def decode(self) -> Frame:
        """Once only. Alpha is dropped, and of several pages the first is taken."""
        with _explained(self.data), self._image:
            if self._image.format in ("JPEG", "MPO") and len(_JPEG_SCAN.findall(self.data)) > _MAX_SCANS:
                raise TooLargeError(f"the JPEG has over {_MAX_SCANS} scans, where ten are usual; save it again")
            frame = self._decode_jpeg() if self.is_plain_jpeg else self._decode_other()
            # After decoding: Pillow turns a TIFF itself and removes the tag, and a PNG's tag may come last.
            mirrored, rotation = self.orientation
            self._image.close()
        pixels: Any = (cv2.flip(frame.host_planes()[0], 1),) if mirrored else frame.pixels
        return replace(frame, pixels=pixels, rotation=rotation) if mirrored or rotation else frame

    def _decode_jpeg(self) -> Frame:
        """Pillow's way to an array holds the interpreter lock for milliseconds; OpenCV's does not."""
        pixels = cv2.imdecode(np.frombuffer(self.data, np.uint8), cv2.IMREAD_ANYCOLOR | cv2.IMREAD_IGNORE_ORIENTATION)
        # Where OpenCV gives up, Pillow says why.
        return self._decode_other() if pixels is None else Frame.from_array(pixels)

    def _decode_other(self) -> Frame:
        image = self._image
        if image.mode.startswith("I") or image.mode == "F":
            pixels = np.asarray(image)
            if image.mode == "F" or pixels.min() < 0 or pixels.max() > 0xFFFF:
                raise InputError("the image has 32-bit, signed or floating-point samples; save it with 8 or 16 bits")
            return Frame.from_array((pixels >> 8).astype(np.uint8))
        image.info.pop("transparency", None)
        return Frame.from_array(np.asarray(image if image.mode in ("RGB", "L") else image.convert("RGB")), "rgb")


def _decode_to_bgr(data: bytes) -> HostPlanes:
    return (replace(Photo(data).decode(), rotation=0).to_bgr(),)


@contextmanager
def _explained(data: bytes) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise InputError(
            "the data is not a JPEG, PNG, WebP, BMP or TIFF image, or its header is damaged; "
            f"it starts with {data[:12]!r}"
        ) from None
    except Image.DecompressionBombError:
        raise TooLargeError(
            f"the picture is over the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"
        ) from None
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise nearly any type on damaged files
        raise InputError(f"the image is truncated or damaged: {error}") from None
