"""A Jetson's way from RTSP to frames, with GStreamer's software decoder in the place of the board's."""

from __future__ import annotations

import tempfile
import threading
import time
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import psutil

from benchmarks.bench import Bench, Rows
from benchmarks.cameras import as_a_camera
from gridsight import Frame
from gridsight.core.frame import HostPlanes
from gridsight.engines.cpu import usable_cores
from gridsight.gpu.device import open_gpu
from gridsight.media.video import jetson
from gridsight.media.video.feed import Feed
from gridsight.media.video.gstreamer import host_planes
from gridsight.settings.camera import VideoSettings
from tests.rtsp import RtspServer, wait_until
from tests.stubs import JETSON_ELEMENTS

_CAMERAS, _WARM_UP_SECONDS = 8, 1
# Few cores cannot decode 30 frames a second, and frames that were skipped would be charged to the others.
_SLOWED = 1 if usable_cores() > _CAMERAS else 3


def xavier(bench: Bench) -> Rows:
    """Counts the processor time of Python's threads, which leaves out GStreamer's own: the parser and the decoder.

    Frames leave the pipeline by a copy, which a board avoids. On the CPU backend they go no further.
    """
    arrived, copies = [], []

    def timed_copy(sample: Any) -> HostPlanes:
        started = time.thread_time()
        planes = host_planes(sample)
        copies.append(time.thread_time() - started)
        return planes

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        rtsp = stack.enter_context(RtspServer(folder))
        settings = VideoSettings(source=rtsp.publish(as_a_camera(bench, folder, _SLOWED)).url, decoder="jetson")
        others = _thread_ids()
        stack.enter_context(patch.multiple(jetson, **JETSON_ELEMENTS, host_planes=timed_copy))
        detector = stack.enter_context(bench.detector()) if bench.backend == "tensorrt" else None
        if detector:
            open_gpu(detector.gpu).sleep_in_waits()  # as the service does
        lanes = _thread_ids() - others

        def deliver(camera: int, frame: Frame) -> None:
            arrived.append(camera)
            if detector:
                detector.finder.find(frame, slot=camera)

        feeds = [Feed(settings, partial(deliver, camera), name=str(camera)) for camera in range(_CAMERAS)]
        for feed in feeds:
            stack.callback(feed.join)
            stack.callback(feed.stop)
            feed.start()
        wait_until(lambda: len(set(arrived)) == _CAMERAS, 60, lambda: [feed.error for feed in feeds])
        ours = _thread_ids() - others

        time.sleep(_WARM_UP_SECONDS)
        frames, seconds, detecting = len(arrived), _used(ours), _used(lanes)
        copies.clear()
        time.sleep(bench.seconds)
        frames, seconds, detecting = len(arrived) - frames, _used(ours) - seconds, _used(lanes) - detecting
        figures = {
            "per_second": frames / bench.seconds,
            "cpu_ms_a_frame": 1000 * seconds / frames,
            "of_which_copying_ms": 1000 * sum(copies) / frames,
            "of_which_detecting_ms": 1000 * detecting / frames,
        }
        return {"GStreamer's path, 8 cameras": {**figures, "decoder": feeds[0].decoder}}


def _thread_ids() -> set[int | None]:
    return {thread.native_id for thread in threading.enumerate()}


def _used(ids: set[int | None]) -> float:
    """These threads' seconds of processor time."""
    return sum(each.user_time + each.system_time for each in psutil.Process().threads() if each.id in ids)
