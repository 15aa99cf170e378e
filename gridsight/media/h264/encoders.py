"""H.264 encoders: the hardware's where it works, else x264."""

from __future__ import annotations

from fractions import Fraction
from typing import Any, Callable, Protocol, cast

import av
import cv2
import numpy as np
from av.video.frame import PictureType

from gridsight.core.errors import DeviceError
from gridsight.core.frame import Pixels
from gridsight.gpu.device import gpu_present, is_jetson
from gridsight.media.h264.jetson import JetsonEncoder
from gridsight.media.h264.mux import TICKS, TIME_BASE, Packet
from gridsight.settings.outputs import OutputSettings

# A new viewer and a new segment wait for a key picture.
_KEY_TICKS = 2 * TICKS
_NOMINAL_RATE = 30
_BITS_PER_PIXEL = 0.1
_OPTIONS = {
    "libx264": {"preset": "superfast", "tune": "zerolatency", "crf": "23"},
    "h264_nvenc": {"preset": "p4", "tune": "ll", "rc": "vbr", "cq": "25", "delay": "0", "zerolatency": "1"},
}


class Codec(Protocol):
    """Takes I420 (BT.601, limited range) as one array of height * 3/2 rows. Fails with DeviceError."""

    name: str

    def encode(self, i420: Pixels, ticks: int, key: bool) -> list[Packet]: ...

    def close(self) -> list[Packet]:
        """The packets that it still held."""


class LibavEncoder:
    def __init__(self, name: str, width: int, height: int, bitrate: int) -> None:
        if name not in av.codecs_available:
            raise DeviceError(f"this build of PyAV has no {name}")
        self.name = name
        self._context = context = cast(Any, av.CodecContext.create(name, "w"))
        context.width, context.height, context.pix_fmt = width, height, "yuv420p"
        context.time_base, context.framerate = TIME_BASE, Fraction(_NOMINAL_RATE)
        limits = {"b": "0", "maxrate": str(bitrate), "bufsize": str(bitrate), "bf": "0", "g": "600", "forced-idr": "1"}
        context.options = {**_OPTIONS[name], **limits, "colorspace": "smpte170m", "color_range": "tv"}

    def encode(self, i420: Pixels, ticks: int, key: bool) -> list[Packet]:
        frame = av.VideoFrame.from_ndarray(i420, format="yuv420p")
        frame.pts, frame.time_base = ticks, TIME_BASE
        frame.pict_type = PictureType.I if key else PictureType.NONE
        return self._run(frame)

    def close(self) -> list[Packet]:
        return self._run(None)

    def _run(self, frame: av.VideoFrame | None) -> list[Packet]:
        try:
            return [Packet(bytes(packet), packet.pts, packet.is_keyframe) for packet in self._context.encode(frame)]
        except av.FFmpegError as error:
            raise DeviceError(f"{self.name} fails: {error.strerror}") from None


def hardware_encoder(width: int, height: int, bitrate: int) -> Codec:
    if is_jetson():
        return JetsonEncoder(width, height, bitrate)
    if gpu_present():
        return LibavEncoder("h264_nvenc", width, height, bitrate)
    raise DeviceError("there is no NVIDIA GPU")


class Encoder:
    """BGR pictures and their times to packets. The first picture sets the size; others are fitted into it."""

    def __init__(self, settings: OutputSettings, hardware: Callable[[int, int, int], Codec] = hardware_encoder) -> None:
        self._settings = settings
        self._hardware = hardware
        self._codec: Codec | None = None
        self._ticks = self._key_ticks = -_KEY_TICKS
        self.description: str | None = None
        """Which encoder is at work, and why not the hardware's."""

    def encode(self, picture: Pixels, seconds: float, key: bool = False) -> list[Packet]:
        """`seconds` counts from zero. `key` asks for a key picture ahead of its turn."""
        self._ticks = max(round(seconds * TICKS), self._ticks + 1, 0)
        key = key or self._ticks - self._key_ticks >= _KEY_TICKS
        if key:
            self._key_ticks = self._ticks
        if self._codec is None:
            height, width = picture.shape[:2]
            self._size = width + width % 2, height + height % 2
            return self._open(self._i420(picture))
        return self._codec.encode(self._i420(picture), self._ticks, key)

    def close(self) -> list[Packet]:
        codec, self._codec = self._codec, None
        return codec.close() if codec else []

    def _open(self, first: Pixels) -> list[Packet]:
        width, height = self._size
        usual = max(500_000, round(width * height * _NOMINAL_RATE * _BITS_PER_PIXEL))
        bitrate = 1000 * self._settings.bitrate_kbps if self._settings.bitrate_kbps else usual
        reason = "as the settings ask"
        if self._settings.encoder == "auto":
            # Only encoding tells: Orin Nano, A100 and H100 have the libraries without the hardware.
            try:
                codec = self._hardware(width, height, bitrate)
                packets = codec.encode(first, self._ticks, True)
                self._codec, self.description = codec, f"{codec.name} (hardware)"
            except DeviceError as error:
                reason = str(error)
        if self._codec is None:
            self._codec, self.description = LibavEncoder("libx264", *self._size, bitrate), f"x264 (software: {reason})"
            packets = self._codec.encode(first, self._ticks, True)
        return packets

    def _i420(self, picture: Any) -> Pixels:
        width, height = self._size
        spare_x, spare_y = width - picture.shape[1], height - picture.shape[0]
        if spare_x not in (0, 1) or spare_y not in (0, 1):
            scale = min(width / picture.shape[1], height / picture.shape[0])
            picture = cv2.resize(picture, [max(1, round(side * scale)) for side in picture.shape[1::-1]])
            spare_x, spare_y = width - picture.shape[1], height - picture.shape[0]
        if spare_x or spare_y:
            top, left = spare_y // 2, spare_x // 2
            border = cv2.BORDER_REPLICATE if max(spare_x, spare_y) == 1 else cv2.BORDER_CONSTANT
            picture = cv2.copyMakeBorder(picture, top, spare_y - top, left, spare_x - left, border)
        return np.asarray(cv2.cvtColor(picture, cv2.COLOR_BGR2YUV_I420))
