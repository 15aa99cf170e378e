"""From a source to its compressed pictures."""

from __future__ import annotations

import time
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import Any, Iterator, NamedTuple

import av
from av.container import InputContainer
from av.packet import Packet

from gridsight.core.errors import InputError
from gridsight.media.video.http import is_mjpeg, jpegs, open_http
from gridsight.media.video.link import Link
from gridsight.media.video.picture import Timing, packet_of
from gridsight.media.video.rtsp import open_rtsp
from gridsight.settings.source import Source

# Start with the first packet, and hold none back.
_NO_DELAY = {"probesize": "32", "analyzeduration": "1", "fpsprobesize": "0", "fflags": "-genpts"}
_VIDEO_ONLY = {**_NO_DELAY, "allowed_media_types": "video"}
_USB_OPTIONS = {"size": "video_size", "fps": "framerate", "format": "input_format"}
_NONBLOCKING = "4"  # AVFMT_FLAG_NONBLOCK, which has no name among the options
_USB_POLL_SECONDS = 0.003


class Demuxed(NamedTuple):
    stream: Any
    packets: Iterator[Packet[Any]]
    timing: Timing


def demux(source: Source, link: Link, cleanup: ExitStack) -> Demuxed:
    timeout = link.settings.timeout
    live = source.kind != "file"
    packets: Iterator[Packet[Any]] | None = None
    if source.kind == "file":
        # An absolute path cannot be taken for a protocol, and a playlist may name nothing but files.
        container = _open(str(Path(source.path).absolute()), {"protocol_whitelist": "file"})
    elif source.kind == "usb":
        options = {_USB_OPTIONS[key]: value for key, value in source.options.items()}
        container = _open(source.path, {**_NO_DELAY, **options, "fflags": _NONBLOCKING}, "v4l2", timeout)
    elif source.kind == "rtsp" and link.settings.transport == "tcp":
        container = open_rtsp(source, link, _VIDEO_ONLY)
    elif source.kind == "rtsp":
        with _in_time(link):
            container = _open(source.url(), {**_VIDEO_ONLY, "rtsp_transport": "udp"}, "rtsp", timeout)
        packets = _timed(container.demux(video=0), link)
    else:
        response = cleanup.enter_context(open_http(source, link))
        if is_mjpeg(response):
            pictures = jpegs(response)
            first = next(pictures, None)
            if first is None:
                raise InputError("the camera closed the connection before its first picture")
            container = _open(BytesIO(first), {}, "mjpeg")
            packets = map(packet_of, chain([first], pictures))
        elif link.guarded:
            raise InputError("the URL is not an MJPEG stream; files and playlists cannot be added through the API")
        else:
            response.close()
            link.release()
            container = _open(source.url(), {"protocol_whitelist": "http,https,tcp,tls,crypto"}, timeout=timeout)
            live = container.duration is None
    cleanup.callback(container.close)
    if link.failure:
        raise InputError(link.failure)
    streams = [stream for stream in container.streams.video if stream.codec_context is not None]
    if not streams:
        raise InputError("it holds no video that can be decoded")
    stream = streams[0]
    if packets is None:
        packets = _polled(container, stream, link) if source.kind == "usb" else container.demux(stream)
    time_base = Fraction(stream.time_base or Fraction(1, 90_000))
    if live:
        return Demuxed(stream, packets, Timing(True))
    rate = stream.average_rate or stream.guessed_rate
    duration = float(stream.duration * time_base) if stream.duration else None
    if duration is None and container.duration and len(container.streams) == 1:
        duration = container.duration / av.time_base
    timing = Timing(False, Fraction(rate) if rate else None, stream.frames or None, time_base, duration)
    return Demuxed(stream, packets, timing)


def _open(
    file: Any, options: dict[str, str], format: str | None = None, timeout: float | None = None
) -> InputContainer:
    container: InputContainer = av.open(
        file, "r", format=format, container_options=options, timeout=timeout, metadata_errors="replace"
    )
    return container


@contextmanager
def _in_time(link: Link) -> Iterator[None]:
    """When its time is up, FFmpeg gives out what it has held back, as if all were well, and would wait once more."""
    deadline = time.monotonic() + link.settings.timeout
    try:
        yield
    finally:
        if time.monotonic() >= deadline:
            link.cut(link.silence())


def _timed(packets: Iterator[Packet[Any]], link: Link) -> Iterator[Packet[Any]]:
    while True:
        with _in_time(link):
            packet = next(packets, None)
        if packet is None:
            return
        yield packet


def _polled(container: InputContainer, stream: Any, link: Link) -> Iterator[Packet[Any]]:
    """Nothing can interrupt a blocking read of a V4L2 device."""
    while not link.is_cut.wait(_USB_POLL_SECONDS):
        try:
            yield from container.demux(stream)
            return
        except BlockingIOError:
            if time.monotonic() > link.heard + link.settings.timeout:
                raise InputError(link.silence()) from None
