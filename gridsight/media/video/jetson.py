"""A Jetson's decoder and CSI cameras, which only GStreamer reaches."""

from __future__ import annotations

import io
import logging
import threading
import time
from contextlib import closing, suppress
from functools import lru_cache, partial
from typing import Any, Iterator

import av
import numpy as np
from av.bitstream import BitStreamFilterContext
from av.packet import Packet

from gridsight.core.errors import DeviceError, InputError
from gridsight.core.frame import Frame
from gridsight.media.video import nvmm
from gridsight.media.video.gstreamer import HOST_CAPS, Pipeline, gst, host_planes, size_of
from gridsight.media.video.link import Link
from gridsight.media.video.picture import Look, Picture, packet_of
from gridsight.settings.source import Source

log = logging.getLogger(__name__)

DECODERS = dict.fromkeys(("h264", "hevc"), "nvv4l2decoder enable-max-performance=true")
# The decoder's output is block-linear, which CUDA cannot address.
CONVERTER = "nvvidconv bl-output=false"
SENSOR = "nvarguscamerasrc sensor-id={sensor} ! video/x-raw(memory:NVMM)"

_PARSERS = {"h264": "h264", "hevc": "h265"}
_STALL_SECONDS = 5
_POLL_SECONDS = 0.005
# A live picture is waited for this long; one that takes longer leaves with the next.
_LIVE_WAIT_SECONDS = 0.025
# Time stamps go through as whole microseconds, which is all that V4L2 keeps, and above zero.
_TICK, _FIRST_TICK = 1000, 1 << 32
_checking = threading.Lock()


@lru_cache(maxsize=None)
def nvmm_works() -> bool:
    """Whether a test picture read from NVMM equals its copy through the CPU."""

    def first_sample(caps: str, read: Any) -> Any:
        source = f"videotestsrc num-buffers=1 pattern=colors ! {HOST_CAPS},width=644,height=362"
        with closing(Pipeline(f"{source} ! {CONVERTER} ! {nvmm.CAPS} ! {CONVERTER} ! {caps}")) as pipeline:
            sample = pipeline.pull(_STALL_SECONDS)
            if sample is None:
                raise DeviceError("the test picture did not arrive")
            return Frame(read(sample), "nv12", *size_of(sample)).host_planes()

    try:
        with closing(nvmm.NvmmReader()) as reader:
            direct, copied = first_sample(nvmm.CAPS, reader.keep), first_sample(HOST_CAPS, host_planes)
        if not all(map(np.array_equal, direct, copied)):
            raise DeviceError("a test picture differs from its copy")
    except DeviceError as error:
        log.warning("video frames will be copied through the CPU, as NVMM cannot be read: %s", error)
        return False
    return True


class _Output:
    """A pipeline from `start` to frames, by NVMM or by a copy."""

    def __init__(self, start: str) -> None:
        with _checking:
            direct = nvmm_works()
        self.name = "jetson-nvmm" if direct else "jetson-copy"
        self._pipeline = Pipeline(f"{start} ! {CONVERTER} ! {nvmm.CAPS if direct else HOST_CAPS}")
        self._nvmm = nvmm.NvmmReader() if direct else None
        self._keep = self._nvmm.keep if self._nvmm else host_planes

    def close(self) -> None:
        self._pipeline.close()
        if self._nvmm:
            self._nvmm.close()


class JetsonDecoder(_Output):
    def __init__(self, codec: str, look: Look, live: bool) -> None:
        name = _PARSERS[codec]
        caps = f"video/x-{name},stream-format=byte-stream,alignment=au"
        super().__init__(f"appsrc name=in format=time caps={caps} ! {name}parse ! {DECODERS[codec]}")
        self._codec, self._look, self._live = codec, look._replace(format="nv12"), live
        self._origin: int | None = None

    def decode(self, packet: Packet[Any], pts: int) -> Iterator[Picture]:
        if self._origin is None:
            self._origin = pts - _FIRST_TICK
        content = _tagged_as_bt601(bytes(packet), self._codec) if packet.is_keyframe else bytes(packet)
        self._pipeline.push(content, max(0, pts - self._origin) * _TICK)
        deadline = time.monotonic() + _STALL_SECONDS
        wait = _LIVE_WAIT_SECONDS if self._live else 0
        while True:
            sample = self._pipeline.pull(wait)
            if sample is not None:
                yield self._picture(sample)
                wait, deadline = 0, time.monotonic() + _STALL_SECONDS
            elif self._pipeline.has_input_waiting:
                wait = _POLL_SECONDS
                _check(deadline)
            else:
                return

    def drain(self) -> Iterator[Picture]:
        self._pipeline.end_input()
        deadline = time.monotonic() + _STALL_SECONDS
        while not self._pipeline.ended:
            sample = self._pipeline.pull(_POLL_SECONDS)
            if sample is not None:
                yield self._picture(sample)
                deadline = time.monotonic() + _STALL_SECONDS
            _check(deadline)

    def _picture(self, sample: Any) -> Picture:
        width, height = size_of(sample)
        if (width, height) != (self._look.width, self._look.height):
            raise DeviceError(f"the decoder gave {width}x{height} for {self._look.width}x{self._look.height} pixels")
        stamp = sample.get_buffer().pts
        pts = None if stamp == gst().CLOCK_TIME_NONE else stamp // _TICK + (self._origin or 0)
        return Picture(pts, self._look, partial(self._keep, sample))


class CsiCamera(_Output):
    def __init__(self, source: Source, link: Link) -> None:
        width, height = map(int, source.options.get("size", "1280x720").split("x"))
        rate = int(source.options.get("fps", 30))
        super().__init__(f"{SENSOR.format(sensor=int(source.path))},width={width},height={height},framerate={rate}/1")
        self._link = link

    def pictures(self) -> Iterator[Picture]:
        link = self._link
        link.heard = time.monotonic()
        while not (link.is_cut.is_set() or self._pipeline.ended):
            sample = self._pipeline.pull(0.1)
            if sample is not None:
                link.heard = time.monotonic()
                width, height = size_of(sample)
                look = Look("nv12", width, height, "bt601", False, 0)  # at any size
                yield Picture(None, look, partial(self._keep, sample))
            elif time.monotonic() > link.heard + link.settings.timeout:
                raise InputError(link.silence())


def _tagged_as_bt601(keyframe: bytes, codec: str) -> bytes:
    """The converter recolours all other pictures to limited-range BT.601. So tagged, they keep the stream's values."""
    with suppress(av.FFmpegError), av.open(io.BytesIO(), "w", format="null") as unused:
        # PyAV 12 tells a filter its codec only through a stream.
        stream: Any = unused.add_stream(codec)
        retag = BitStreamFilterContext(f"{codec}_metadata=matrix_coefficients=6:video_full_range_flag=0", stream)
        return b"".join(map(bytes, retag.filter(packet_of(keyframe))))
    return keyframe  # damaged, which the decoder may still conceal


def _check(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise DeviceError(f"the hardware decoder has given nothing for {_STALL_SECONDS} s")
