"""One picture, on the host or the GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Literal, NamedTuple, Protocol, Tuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gridsight.core.errors import InputError, TooLargeError

MAX_PIXELS = 128_000_000
# JPEG's own limit. Resizing a thin, endless strip would cost far more than its pixels suggest.
MAX_SIDE = 65_535

PixelFormat = Literal["bgr", "rgb", "gray", "nv12", "i420"]
ColorMatrix = Literal["bt601", "bt709"]
Pixels = NDArray[np.uint8]
HostPlanes = Tuple[Pixels, ...]

_LUMA_RED_BLUE = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}
_CLOCKWISE = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}


class DevicePlane(NamedTuple):
    address: int
    pitch: int


class DevicePixels(Protocol):
    """Pixels in GPU memory. They stay valid while this object is referenced."""

    @property
    def gpu(self) -> int:
        """Index of the GPU that holds them, or -1 for a software decoder's, which only `download` gives."""

    @property
    def planes(self) -> tuple[DevicePlane, ...]: ...

    @property
    def written(self) -> Any:
        """A CUDA event, for which any reader of `planes` must wait."""

    def download(self) -> HostPlanes: ...


@dataclass(frozen=True, eq=False)
class JpegPixels:
    """BGR pixels that are still compressed, for a GPU to decode with the rest of their batch."""

    data: bytes
    download: Callable[[], HostPlanes]
    """Decodes them on the CPU."""


@dataclass(frozen=True, eq=False)
class Frame:
    """Pixels as they were decoded, and how to read them.

    Host planes, whose rows may be padded: `bgr` and `rgb` have one, (h, w, 3); `gray` has (h, w); `nv12`
    has (h, w) and (h2, w2, 2); `i420` has (h, w) and twice (h2, w2). h2 and w2 are halves, rounded up.
    """

    pixels: HostPlanes | DevicePixels | JpegPixels
    format: PixelFormat
    stored_width: int
    stored_height: int
    matrix: ColorMatrix = "bt601"
    full_range: bool = False
    rotation: int = 0
    """Degrees clockwise (0, 90, 180 or 270) that turn the stored picture upright."""
    index: int = 0
    time: float = 0.0
    """Seconds: from the start of a file, or since the epoch for a live source."""
    arrival: float | None = None
    """For a live source, the same moment by `time.monotonic`."""
    reduced: Frame | None = None
    """A smaller copy, decoded already, for a model that needs no more."""

    def __post_init__(self) -> None:
        check_size(self.stored_width, self.stored_height)
        if self.rotation and self.rotation not in _CLOCKWISE:
            raise InputError(f"rotation must be 0, 90, 180 or 270, not {self.rotation}")
        if isinstance(self.pixels, tuple):
            # Kernels trust these shapes, so a mismatch would read outside the planes.
            found = [plane.shape for plane in self.pixels]
            if found != self.plane_shapes or any(plane.dtype != np.uint8 for plane in self.pixels):
                raise InputError(
                    f"a {self.format} frame needs uint8 planes of shapes {self.plane_shapes}, "
                    f"not {[f'{plane.dtype}{plane.shape}' for plane in self.pixels]}"
                )

    @classmethod
    def from_array(cls, array: NDArray[Any], order: Literal["bgr", "rgb"] = "bgr") -> Frame:
        """Wrap a uint8 array of shape (h, w), (h, w, 1), (h, w, 3) or (h, w, 4), without copying it."""
        channels = array.shape[2] if array.ndim == 3 else 1
        if array.dtype != np.uint8 or array.ndim not in (2, 3) or channels not in (1, 3, 4):
            raise InputError(
                "an image array must be uint8 with shape (height, width) or (height, width, 1, 3 or 4), "
                f"not {array.dtype} {array.shape}"
            )
        height, width = array.shape[:2]
        if channels == 1:
            return cls((array.reshape(height, width),), "gray", width, height)
        return cls((array[:, :, :3],), order, width, height)

    @property
    def width(self) -> int:
        """Of the upright picture, to which boxes refer."""
        return self.stored_height if self.rotation % 180 else self.stored_width

    @property
    def height(self) -> int:
        return self.stored_width if self.rotation % 180 else self.stored_height

    @property
    def steady_time(self) -> float:
        """What intervals are measured by: setting the wall clock does not move it."""
        return self.time if self.arrival is None else self.arrival

    @property
    def is_yuv(self) -> bool:
        return self.format in ("nv12", "i420")

    @property
    def plane_shapes(self) -> list[tuple[int, ...]]:
        full = (self.stored_height, self.stored_width)
        if not self.is_yuv:
            return [full if self.format == "gray" else (*full, 3)]
        half = ((self.stored_height + 1) // 2, (self.stored_width + 1) // 2)
        return [full, (*half, 2)] if self.format == "nv12" else [full, half, half]

    @property
    def gpu_pixels(self) -> DevicePixels | None:
        """Its pixels, if a GPU holds them."""
        pixels = self.pixels
        return None if isinstance(pixels, (tuple, JpegPixels)) or pixels.gpu < 0 else pixels

    @property
    def host_bytes(self) -> int:
        """About what its pixels take, or will once decoded. 0 on the GPU, where a pool bounds them."""
        return 0 if self.gpu_pixels else 3 * self.stored_width * self.stored_height

    def host_planes(self) -> HostPlanes:
        return self.pixels if isinstance(self.pixels, tuple) else self.pixels.download()

    def to_bgr(self) -> Pixels:
        """The upright picture, (height, width, 3). It may share memory with the frame: copy to draw."""
        planes = self.host_planes()
        picture: Any = planes[0]
        if self.is_yuv:
            chroma = cv2.split(planes[1]) if self.format == "nv12" else planes[1:]
            yuv = cv2.merge(
                [picture, *(_doubled(plane)[: self.stored_height, : self.stored_width] for plane in chroma)]
            )
            picture = cv2.transform(yuv, yuv_to_rgb(self.matrix, self.full_range)[::-1])
        elif self.format != "bgr":
            picture = cv2.cvtColor(picture, cv2.COLOR_GRAY2BGR if self.format == "gray" else cv2.COLOR_RGB2BGR)
        if self.rotation:
            picture = cv2.rotate(picture, _CLOCKWISE[self.rotation])
        return np.asarray(picture)


def _doubled(plane: Any) -> Pixels:
    """Each pixel as four. OpenCV merges single channels several times faster than it resizes, or merges others."""
    return np.repeat(cv2.merge([plane, plane]), 2, axis=0).reshape(2 * len(plane), -1)


def check_size(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise InputError(f"the picture is empty ({width}x{height})")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise TooLargeError(
            f"the picture is {width}x{height}, over the limit of {MAX_PIXELS // 10**6} megapixels "
            f"or {MAX_SIDE} pixels a side; scale it down"
        )


def yuv_to_rgb(matrix: ColorMatrix, full_range: bool) -> NDArray[np.float32]:
    """The 3x4 matrix that takes (Y, U, V, 1) to (R, G, B)."""
    red, blue = _LUMA_RED_BLUE[matrix]
    green = 1 - red - blue
    weights = np.array(
        [
            [1, 0, 2 * (1 - red)],
            [1, -2 * blue * (1 - blue) / green, -2 * red * (1 - red) / green],
            [1, 2 * (1 - blue), 0],
        ]
    )
    if not full_range:
        weights *= (255 / 219, 255 / 224, 255 / 224)
    zero_point = np.array([0 if full_range else 16, 128, 128])
    return np.column_stack([weights, -weights @ zero_point]).astype(np.float32)
