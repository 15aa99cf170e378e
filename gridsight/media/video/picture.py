"""What every decoder gives."""

from __future__ import annotations

from fractions import Fraction
from typing import TYPE_CHECKING, Any, Callable, Iterator, NamedTuple, Protocol

from gridsight.core.frame import ColorMatrix, DevicePixels, HostPlanes, PixelFormat

if TYPE_CHECKING:
    from av.packet import Packet


class Timing(NamedTuple):
    live: bool
    rate: Fraction | None = None
    frame_count: int | None = None
    time_base: Fraction = Fraction(1, 90_000)
    duration: float | None = None


class Look(NamedTuple):
    """How to read a picture's pixels, in the order of `Frame`'s fields."""

    format: PixelFormat
    width: int
    height: int
    matrix: ColorMatrix
    full_range: bool
    rotation: int


class Picture(NamedTuple):
    """A decoded picture that has cost no copy yet."""

    pts: int | None
    look: Look
    keep: Callable[[], HostPlanes | DevicePixels]
    """Gives pixels that outlive the decoder. Call it before asking for the next picture."""


class HardwareDecoder(Protocol):
    """Decodes 8-bit 4:2:0 H.264 or H.265 of one size. It fails with `DeviceError`."""

    name: str

    def decode(self, packet: Packet[Any], pts: int) -> Iterator[Picture]:
        """`packet` is one picture in Annex B form."""

    def drain(self) -> Iterator[Picture]: ...

    def close(self) -> None: ...


def usual_matrix(height: int) -> ColorMatrix:
    """The convention for video that does not say."""
    return "bt709" if height > 576 else "bt601"


def packet_of(content: bytes) -> Packet[Any]:
    from av.packet import Packet

    # In FFmpeg's own memory, which has the padding that its decoders read into.
    packet = Packet(len(content))
    packet.update(content)
    packet.is_keyframe = True
    return packet
