"""A GStreamer pipeline that ends in NV12 pictures."""

from __future__ import annotations

import threading
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from typing import Any, Iterator

import numpy as np

from gridsight.core.errors import DeviceError
from gridsight.core.frame import HostPlanes

HOST_CAPS = "video/x-raw,format=NV12"
# PyGObject makes a class at its first use. Two threads at once make two, and calls fail from then on.
_CLASSES = {
    "Gst": (
        *("Bin", "Buffer", "BufferFlags", "Bus", "Caps", "Element", "Event", "FlowReturn", "MapFlags", "MapInfo"),
        *("Message", "MessageType", "Pad", "ParseContext", "ParseFlags", "Pipeline", "Preset", "Sample", "State"),
        *("StateChangeReturn", "Structure", "URIHandler"),
    ),
    "GstBase": ("BaseSink", "BaseSrc"),
    "GstVideo": ("VideoEncoder", "VideoInfo", "VideoMeta"),
}
_starting = threading.Lock()


@lru_cache(maxsize=None)
def gst() -> Any:
    """`Gst`, initialised and safe to use from several threads."""
    with _starting:
        try:
            import gi

            gi.require_versions(dict.fromkeys(_CLASSES, "1.0"))
            from gi.repository import Gst
        except (ImportError, ValueError) as error:
            raise DeviceError(
                f"GStreamer cannot be imported ({error}); install python3-gi and gir1.2-gst-plugins-base-1.0, "
                "and make the virtual environment with --system-site-packages"
            ) from None
        Gst.init([])
        for namespace, names in _CLASSES.items():
            for name in names:
                getattr(import_module(f"gi.repository.{namespace}"), name)
    return Gst


class Pipeline:
    """`description` must hold no text of a user's. It may start with an `appsrc` named `in`."""

    def __init__(self, description: str) -> None:
        self._gst = Gst = gst()
        from gi.repository import GLib

        try:
            self._pipeline = Gst.parse_launch_full(
                f"{description} ! appsink name=out sync=false max-buffers=2 enable-last-sample=false",
                None,
                Gst.ParseFlags.FATAL_ERRORS,
            )
        except GLib.Error as error:
            raise DeviceError(f"GStreamer: {error.message}") from None
        self._source, self._sink = self._pipeline.get_by_name("in"), self._pipeline.get_by_name("out")
        self._bus = self._pipeline.get_bus()
        if self._pipeline.set_state(Gst.State.PLAYING) == Gst.StateChangeReturn.FAILURE:
            try:
                self._check()
                raise DeviceError("GStreamer: the pipeline does not start")
            finally:
                self.close()

    @property
    def has_input_waiting(self) -> bool:
        return bool(self._source.get_property("current-level-bytes"))

    @property
    def ended(self) -> bool:
        return bool(self._sink.get_property("eos"))

    def push(self, content: bytes, pts: int) -> None:
        buffer = self._gst.Buffer.new_wrapped(content)
        buffer.pts = pts
        self._source.emit("push-buffer", buffer)

    def end_input(self) -> None:
        self._source.emit("end-of-stream")

    def pull(self, seconds: float) -> Any:
        """The next sample, or None."""
        sample = self._sink.emit("try-pull-sample", int(seconds * self._gst.SECOND))
        if sample is None:
            self._check()
        return sample

    def close(self) -> None:
        self._pipeline.set_state(self._gst.State.NULL)

    def _check(self) -> None:
        # This also throws away the other messages, which would pile up.
        message = self._bus.pop_filtered(self._gst.MessageType.ERROR)
        if message:
            raise DeviceError(f"GStreamer: {message.parse_error()[0].message}")


def size_of(sample: Any) -> tuple[int, int]:
    structure = sample.get_caps().get_structure(0)
    return structure.get_int("width")[1], structure.get_int("height")[1]


@contextmanager
def mapped(sample: Any) -> Iterator[Any]:
    buffer = sample.get_buffer()
    readable, memory = buffer.map(gst().MapFlags.READ)
    if not readable:
        raise DeviceError("GStreamer: a decoded picture cannot be read")
    try:
        yield memory.data
    finally:
        buffer.unmap(memory)


def host_planes(sample: Any) -> HostPlanes:
    """A copy, since the pipeline has few buffers and stalls while they are held."""
    from gi.repository import GstVideo

    layout = GstVideo.buffer_get_video_meta(sample.get_buffer())
    if layout is None:
        if hasattr(GstVideo.VideoInfo, "new_from_caps"):
            layout = GstVideo.VideoInfo.new_from_caps(sample.get_caps())
        else:  # GStreamer 1.16, as in JetPack 5
            layout = GstVideo.VideoInfo()
            layout.from_caps(sample.get_caps())
    width, height = size_of(sample)
    with mapped(sample) as memory:
        content = bytes(memory)
    return (
        np.ndarray((height, width), np.uint8, content, layout.offset[0], (layout.stride[0], 1)),
        np.ndarray(
            ((height + 1) // 2, (width + 1) // 2, 2), np.uint8, content, layout.offset[1], (layout.stride[1], 2, 1)
        ),
    )
