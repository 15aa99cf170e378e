import socket

import cv2
import numpy as np
import pytest
import yaml

from tests import stubs
from tests.server import serve

BOX = [100, 100, 200, 400]


def photo(red_tiles=(), suffix=".png", size=(640, 480)):
    """Tiles are (column, row, redness), as `stubs.write_red_model` sees them."""
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for column, row, redness in red_tiles:
        pixels[row * 64 : row * 64 + 64, column * 64 : column * 64 + 64, 2] = redness
    return cv2.imencode(suffix, pixels)[1].tobytes()


def start_upload(server, length, first_part=b"", path="/v1/detect"):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode())
    connection.sendall(first_part)
    return connection


def detail(reply, status):
    """Of a reply that must be a problem document with this status."""
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/problem+json"), reply.text
    assert reply.json()["status"] == status and reply.json()["title"]
    return reply.json()["detail"]


@pytest.fixture(scope="session")
def box_model(tmp_path_factory):
    return stubs.write_one_box_model(tmp_path_factory.mktemp("model") / "box.onnx")


@pytest.fixture(scope="session")
def server(tmp_path_factory, box_model):
    folder = tmp_path_factory.mktemp("server")
    stubs.write_red_model(folder / "red.onnx")
    votes = [(0, 3, 3, 0.6, BOX), (1, 3, 3, 0.9, BOX), (2, 3, 3, 0.8, BOX)]
    stubs.write_model(folder / "mixed.onnx", *stubs.grids(votes, classes=3))
    models = [
        {"model": str(box_model), "labels": ["person"]},
        {"model": "red.onnx"},
        {"model": "mixed.onnx", "labels": ["Person", "Bag", "Car"], "clustering": "nms"},
    ]
    (folder / "settings.yaml").write_text(yaml.safe_dump({"models": models}))
    with serve("--config", folder / "settings.yaml", "--backend", "cpu") as running:
        yield running
        assert "Traceback" not in running.log
