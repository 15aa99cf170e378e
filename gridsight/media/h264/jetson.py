"""Jetson's hardware encoder, through GStreamer."""

from __future__ import annotations

from collections import deque

import numpy as np

from gridsight.core.errors import DeviceError
from gridsight.core.frame import Pixels
from gridsight.media.h264.mux import TICKS, Packet
from gridsight.media.video.gstreamer import HOST_CAPS, Pipeline, gst, mapped

_ELEMENTS = (
    "nvvidconv ! video/x-raw(memory:NVMM),format=NV12 ! nvv4l2h264enc name=encoder bitrate={bitrate} "
    "insert-sps-pps=1 insert-vui=1 iframeinterval=60 idrinterval=60 maxperf-enable=1 poc-type=2"
)
_MOST_UNDER_WAY = 8
_USUAL_SECONDS, _LONGEST_SECONDS = 0.03, 5


class _Pipeline(Pipeline):
    def force_key(self) -> None:
        from gi.repository import GObject, GstVideo

        encoder = self._pipeline.get_by_name("encoder")
        if GObject.signal_lookup("force-IDR", encoder):  # NVIDIA's way
            encoder.emit("force-IDR")
        else:
            request = GstVideo.video_event_new_upstream_force_key_unit(gst().CLOCK_TIME_NONE, True, 0)
            encoder.get_static_pad("src").send_event(request)


class JetsonEncoder:
    name = "nvv4l2h264enc"

    def __init__(self, width: int, height: int, bitrate: int, elements: str = _ELEMENTS) -> None:
        """`elements` takes NV12 to H.264, with the encoder named `encoder`."""
        self._pipeline = _Pipeline(
            f"appsrc name=in format=time caps={HOST_CAPS},width={width},height={height},framerate=30/1,"
            f"colorimetry=bt601 ! {elements.format(bitrate=bitrate)} ! h264parse config-interval=-1 "
            "! video/x-h264,stream-format=byte-stream,alignment=au"
        )
        self._width, self._height = width, height
        # GStreamer pads rows to four bytes.
        self._nv12 = np.zeros((height * 3 // 2, -(-width // 4) * 4), np.uint8)
        self._under_way: deque[int] = deque()
        self._started = False

    def encode(self, i420: Pixels, ticks: int, key: bool) -> list[Packet]:
        width, height = self._width, self._height
        self._nv12[:height, :width] = i420[:height]
        self._nv12[height:, 0:width:2], self._nv12[height:, 1:width:2] = i420[height:].reshape(2, height // 2, -1)
        try:
            if key and self._started:
                self._pipeline.force_key()
            self._pipeline.push(self._nv12.tobytes(), ticks * 10**9 // TICKS)
            self._under_way.append(ticks)
            # The first picture gets long enough to show an error, while software can still take over.
            packets = self._collect(_USUAL_SECONDS if self._started else _LONGEST_SECONDS, 0)
            self._started = True
            return packets + self._drain(_MOST_UNDER_WAY)
        except DeviceError:
            self._under_way.clear()
            self._pipeline.close()
            raise

    def close(self) -> list[Packet]:
        try:
            self._pipeline.end_input()
            return self._drain(0)
        finally:
            self._pipeline.close()

    def _drain(self, leave: int) -> list[Packet]:
        packets = self._collect(_LONGEST_SECONDS, leave)
        if len(self._under_way) > leave:
            raise DeviceError(f"{self.name} has given nothing for {_LONGEST_SECONDS} s")
        return packets

    def _collect(self, seconds: float, leave: int) -> list[Packet]:
        packets = []
        while len(self._under_way) > leave and (sample := self._pipeline.pull(seconds)) is not None:
            key = not sample.get_buffer().has_flags(gst().BufferFlags.DELTA_UNIT)
            with mapped(sample) as memory:
                packets.append(Packet(bytes(memory), self._under_way.popleft(), key))
        return packets
