"""A clip whose red tile moves with every frame, for the stub model that finds red."""

import socket
from contextlib import contextmanager
from fractions import Fraction

import av
import numpy as np
import pytest
import yaml

from tests.outputs.pictures import box_colored
from tests.rtsp import RtspServer, find_mediamtx
from tests.server import serve, wait_until
from tests.stubs import write_red_model

SIZE = (640, 480)
RATE = 10
PLACES = 10
ROW = slice(192, 256)


def scene(place, grain=0):
    """BGR. Grain, kept out of the red channel and the tile's rows, makes JPEGs large."""
    picture = np.zeros((SIZE[1], SIZE[0], 3), np.uint8)
    if grain:
        picture[320:, :, 0] = np.random.default_rng(place).integers(0, grain, (160, SIZE[0]))
    picture[ROW, 64 * place : 64 * place + 64, 2] = 255
    return picture


def write_scene(path, milliseconds=range(0, 1000, 1000 // RATE), grain=0):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", RATE, options={"preset": "ultrafast", "g": "5", "crf": "18"})
        stream.width, stream.height = SIZE
        stream.codec_context.time_base = Fraction(1, 1000)
        for index, time in enumerate(milliseconds):
            frame = av.VideoFrame.from_ndarray(scene(index % PLACES, grain), "bgr24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def place_of(picture):
    """Of the red tile in an annotated picture, whose box must lie round that same tile."""
    place = int(picture[224, 32::64, 2].argmax())
    outline = np.flatnonzero(box_colored(picture)[240:262].any(axis=0))
    assert outline.size and 64 * place - 3 <= outline[0] and outline[-1] <= 64 * place + 67
    return place


def rtsp_server(folder, **options):
    if not find_mediamtx():
        pytest.skip("needs mediamtx on PATH, or GRIDSIGHT_MEDIAMTX")
    return RtspServer(folder, **options)


@contextmanager
def serve_cameras(folder, cameras, *arguments, labels=("red",), backend="cpu", **options):
    """With the model that finds red."""
    model = {"model": "red.onnx", "labels": list(labels), "threshold": 0.5, "filter": "nearest", "backend": backend}
    write_red_model(folder / "red.onnx")
    (folder / "settings.yaml").write_text(yaml.safe_dump({"models": [model], "cameras": cameras}))
    with serve("--config", folder / "settings.yaml", *arguments, **options) as server:
        yield server


def status(server, id):
    return server.http.get(f"/v1/streams/{id}").raise_for_status().json()


def wait_for_frames(server, id, count=1):
    goal = status(server, id)["frames"] + count
    wait_until(lambda: status(server, id)["frames"] >= goal)


def stalled_viewer(server, path):
    """A socket that asks, and then never reads."""
    viewer = socket.socket()
    viewer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    viewer.connect(("127.0.0.1", server.port))
    viewer.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    return viewer
