"""Finished H.264 packets into a container.

`publish.py` runs this file as a program of its own. It imports nothing of gridsight, so that process stays small.
"""

from __future__ import annotations

import io
import signal
import sys
from contextlib import suppress
from fractions import Fraction
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import av

TICKS = 90_000
TIME_BASE = Fraction(1, TICKS)
NETWORK_SECONDS = 5


class Packet(NamedTuple):
    """One picture, in Annex B form. Pictures are never reordered, and each key picture carries SPS and PPS."""

    data: bytes
    ticks: int
    key: bool


class Muxer:
    """Writes the header at once, from the key packet `first`, whose time becomes zero."""

    def __init__(self, target: Any, format: str, first: Packet, **options: str) -> None:
        self._origin = first.ticks
        self._container: Any = av.open(target, "w", format=format, container_options=options)
        try:
            # The packets may come from any encoder, so the stream's parameters are read out of them.
            with av.open(io.BytesIO(first.data), "r", format="h264") as sample:
                self._stream = add_like(self._container, sample.streams.video[0])
            self._container.start_encoding()
        except BaseException:
            with suppress(av.FFmpegError, OSError):
                self._container.close()
            raise

    def write(self, packet: Packet, duration: int = 0) -> None:
        out: Any = av.Packet(len(packet.data))
        out.update(packet.data)
        out.stream, out.time_base = self._stream, TIME_BASE
        out.pts = out.dts = packet.ticks - self._origin
        out.duration, out.is_keyframe = duration, packet.key
        self._container.mux_one(out)

    def close(self) -> None:
        self._container.close()


def add_like(container: Any, template: Any) -> Any:
    if hasattr(container, "add_stream_from_template"):  # since PyAV 14
        return container.add_stream_from_template(template)
    return container.add_stream(template=template)


def relay(parent: Connection) -> None:
    """Takes an RTSP URL and then packets, and answers each packet: None, or why it was not sent. None hangs up."""
    url, muxer = parent.recv(), None
    while True:
        message, failure = parent.recv(), None
        try:
            if message:
                packet = Packet(*message)
                muxer = muxer or Muxer(url, "rtsp", packet, rtsp_transport="tcp", timeout=f"{NETWORK_SECONDS}000000")
                muxer.write(packet)
        except (av.FFmpegError, OSError) as error:
            failure = error.strerror or type(error).__name__  # the whole message would hold the URL
        parent.send(failure)
        if muxer and (failure or not message):
            with suppress(av.FFmpegError, OSError):
                muxer.close()
            muxer = None


if __name__ == "__main__":
    # Ctrl-C reaches the whole process group; this program ends when its parent does.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        relay(Connection(int(sys.argv[1])))
