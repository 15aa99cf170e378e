"""Frames with known content, and ways to read videos back."""

import shutil
import subprocess

import av
import cv2
import numpy as np
import pytest

from gridsight import Detections, Frame
from gridsight.media.draw import PALETTE


def found(boxes, size, labels=("person",)):
    count = len(boxes)
    corners = np.array(boxes, np.float32).reshape(count, 4)
    return Detections(corners, np.full(count, 0.9, np.float32), np.zeros(count, np.int32), tuple(labels), *size)


def plain(size, level=0, **details):
    return Frame((np.full((size[1], size[0], 3), level, np.uint8),), "bgr", *size, **details)


def noise(seed, size=(320, 240)):
    return np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)


def box_colored(picture):
    """Where a BGR picture has the colour of class 0, give or take compression."""
    return cv2.inRange(picture, np.subtract(PALETTE[0], 60), np.add(PALETTE[0], 60)) > 0


def decoded(path):
    """(seconds, BGR picture) for each frame."""
    with path.open("rb") as file, av.open(file) as container:
        return [(frame.time, frame.to_ndarray(format="bgr24")) for frame in container.decode(video=0)]


# What a client may say of the pictures that it skips, when it joins a live stream between two key pictures.
_JOINING = ("Missing reference picture", "decode_slice_header error", "Last message repeated")


def play(source, size, *options, frames=None):
    """The BGR pictures that the FFmpeg program decodes, with no complaint, from a file or URL."""
    program = shutil.which("ffmpeg") or pytest.skip("needs ffmpeg on PATH")
    limit = ["-frames:v", str(frames)] if frames else []
    output = ["-vsync", "drop", "-f", "rawvideo", "-pix_fmt", "bgr24", "-"]
    command = [program, "-nostdin", "-v", "error", *options, "-i", str(source), *limit, *output]
    done = subprocess.run(command, capture_output=True, timeout=60)
    complaints = done.stderr.decode().splitlines()
    if str(source).startswith("rtsp:"):
        complaints = [line for line in complaints if not any(words in line for words in _JOINING)]
    assert (done.returncode, complaints) == (0, [])
    return np.frombuffer(done.stdout, np.uint8).reshape(-1, size[1], size[0], 3)
