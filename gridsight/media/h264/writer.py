"""A video file."""

from __future__ import annotations

import logging
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Iterator

import av

from gridsight.core.errors import InputError, SettingsError
from gridsight.core.frame import Pixels
from gridsight.media.h264.encoders import Encoder
from gridsight.media.h264.mux import TICKS, Muxer, Packet
from gridsight.settings.outputs import OutputSettings

log = logging.getLogger(__name__)
CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska"}


def check_name(path: Path) -> None:
    if path.suffix.lower() not in CONTAINERS:
        raise SettingsError(f"cannot write a video to {path}: the name must end in {', '.join(CONTAINERS)}")


class VideoWriter:
    """Keeps every frame, at its own time. The file appears when the first frame is written."""

    def __init__(self, path: Path, encoder: Encoder | None = None) -> None:
        check_name(path)
        self._path = path
        self._encoder = encoder or Encoder(OutputSettings())
        self._open = ExitStack()
        self._muxer: Muxer | None = None
        self._start: float | None = None
        # A packet's duration is known only when the next arrives.
        self._held: Packet | None = None
        self._duration = TICKS // 30

    def write(self, seconds: float, picture: Pixels) -> None:
        if self._start is None:
            self._start = seconds
        with self._explained():
            self._add(self._encoder.encode(picture, seconds - self._start))

    def close(self) -> None:
        with self._explained(), self._open:
            self._add(self._encoder.close())
            held, self._held = self._held, None
            if self._muxer and held:
                self._muxer.write(held, self._duration)

    def __enter__(self) -> VideoWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _add(self, packets: list[Packet]) -> None:
        for packet in packets:
            if self._muxer is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                # Opened here, as FFmpeg would take a name with a colon for a protocol.
                file = self._open.enter_context(self._path.open("wb"))
                self._muxer = Muxer(file, CONTAINERS[self._path.suffix.lower()], packet)
                self._open.callback(self._muxer.close)
                log.info("writing %s with %s", self._path, self._encoder.description)
            if self._held:
                self._duration = packet.ticks - self._held.ticks
                self._muxer.write(self._held, self._duration)
            self._held = packet

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, av.FFmpegError) as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}") from None
