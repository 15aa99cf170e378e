"""What is set up at its first use, which cameras that start together must not do side by side."""

import multiprocessing
import sys
from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest

from gridsight import open_video
from gridsight.core.errors import DeviceError
from gridsight.media.h264.jetson import JetsonEncoder
from gridsight.media.video import jetson
from gridsight.media.video.gstreamer import Pipeline, gst
from tests.programs import run
from tests.stubs import JETSON_ELEMENTS, JETSON_ENCODER


def classes_made():
    from gi.module import get_introspection_module

    modules = map(get_introspection_module, ("Gst", "GstBase", "GstVideo", "GLib", "GObject"))
    return {f"{m.__name__}.{name}" for m in modules for name, value in vars(m).items() if isinstance(value, type)}


def classes_made_after_the_start(clip):
    gst()
    before = classes_made()
    with patch.multiple(jetson, **JETSON_ELEMENTS):
        assert len(list(open_video(clip, decoder="jetson"))) == 120
        with open_video("csi://0?size=320x240") as video:
            next(video)
    with closing(JetsonEncoder(320, 240, 500_000, JETSON_ENCODER)) as encoder:
        for ticks in range(2):
            encoder.encode(np.zeros((360, 320), np.uint8), ticks, key=True)
    for description in ("no-such-element", "filesrc"):
        with pytest.raises(DeviceError):
            Pipeline(description)
    return sorted(classes_made() - before)


def test_the_start_makes_every_class_that_pipelines_use(stand_in_elements, clip):
    with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
        assert fresh_process.apply(classes_made_after_the_start, (clip,)) == []


OPEN_TOGETHER = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
from gridsight import open_video

def first_frame(source):
    together.wait()
    return next(open_video(source, decoder="software"))

together = threading.Barrier(6)
with ThreadPoolExecutor(6) as threads:
    for opened in [threads.submit(first_frame, source) for source in [sys.argv[1]] * 4 + ["csi://0"] * 2]:
        print(opened.exception() or "opened")
"""


def test_a_programs_first_files_and_csi_cameras_open_together(clip):
    for _ in range(3):
        outcomes = run(sys.executable, "-c", OPEN_TOGETHER, clip).splitlines()
        assert outcomes[:4] == ["opened"] * 4
        assert all(outcome == "opened" or "GStreamer" in outcome for outcome in outcomes[4:]), outcomes
