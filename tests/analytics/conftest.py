import os
import sys

import av
import numpy as np
import pytest

from gridsight import Detector
from tests.stubs import grids, write_model, write_red_model

# The published tracker needs Python 3.9.
collect_ignore = ["test_rival.py"] if sys.version_info < (3, 9) else []


def pytest_configure(config):
    config.addinivalue_line("markers", "whole: runs all of the test data; on the CPU only with GRIDSIGHT_SOAK=1")


def pytest_collection_modifyitems(config, items):
    if os.environ.get("GRIDSIGHT_SOAK") != "1":
        slow = [item for item in items if item.get_closest_marker("whole") and not item.get_closest_marker("gpu")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session")
def red_model(tmp_path_factory):
    return write_red_model(tmp_path_factory.mktemp("red") / "red.onnx")


@pytest.fixture(scope="session")
def red_options():
    return {"backend": "cpu", "filter": "nearest", "labels": ["red"], "threshold": 0.5, "coverage_threshold": 0.3}


@pytest.fixture(scope="session")
def wide_model(tmp_path_factory):
    """As the red model, but its boxes are 256 wide, so that those of neighbouring squares overlap."""
    votes = [
        (0, row, column, 0, np.array([column // 4, row // 4] * 2) * 64 + (-96, 0, 160, 64))
        for row in range(30)
        for column in range(40)
    ]
    return write_model(tmp_path_factory.mktemp("wide") / "wide.onnx", *grids(votes), gain=1.0)


@pytest.fixture
def red(wide_model, red_options):
    with Detector(wide_model, **red_options) as detector:
        yield detector


@pytest.fixture(scope="session")
def walk(tmp_path_factory):
    """Two seconds at 20 frames/s: a red square stands, steps from x=128 to x=448, and stands again."""
    path = tmp_path_factory.mktemp("walk") / "walk.mp4"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=20, options={"preset": "ultrafast", "crf": "10"})
        stream.width, stream.height = 640, 480
        for number in range(40):
            picture = np.zeros((480, 640, 3), np.uint8)
            left = 64 * int(np.clip(number // 4, 2, 7))
            picture[192:256, left : left + 64, 2] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="bgr24")))
        container.mux(stream.encode())
    return path
