import random
import re
import socket
import struct
import sys
import time
from contextlib import ExitStack

import pytest

from tests.server import serve, wait_until
from tests.service.conftest import detail, photo, start_upload

FILES = 128
CRAMPED = f"""
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, ({FILES}, {FILES}))
from gridsight.cli import main
main()
"""


@pytest.fixture(scope="module")
def cramped(box_model):
    options = {"program": [sys.executable, "-c", CRAMPED], "env": {"GRIDSIGHT_UPLOAD_TIMEOUT": "100"}}
    with serve("--model", box_model, "--backend", "cpu", **options) as server:
        yield server
        assert "Traceback" not in server.log


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=30)


def test_idle_clients_cannot_take_every_descriptor(cramped):
    with ExitStack() as idle:
        for _ in range(2 * FILES):
            connection = idle.enter_context(connect(cramped))
            connection.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
            assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        assert cramped.http.post("/v1/detect", content=photo()).status_code == 200


def test_stalled_uploads_leave_room_for_probes_and_leave_nothing_behind(cramped):
    most = FILES * 3 // 8
    with ExitStack() as stalled:
        for _ in range(most):
            stalled.enter_context(start_upload(cramped, 1000, b"stalls"))
        wait_until(lambda: cramped.metric("gridsight_queued_bytes") > most * 32768)
        assert "open files" in detail(cramped.http.post("/v1/detect", content=photo()), 503)
        assert cramped.http.get("/readyz").status_code == 200
    wait_until(lambda: cramped.metric("gridsight_queued_bytes") == 0)
    assert cramped.http.post("/v1/detect", content=photo()).status_code == 200


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        (b"", b"GET /docs HTTP/1.1\r\n\r\n"),
        (b"POST /v1/detect HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n", b"A-Trailer: with a value\r\n"),
    ],
    ids=["requests", "trailers"],
)
def test_a_client_that_sends_without_end_is_cut_off(cramped, start, repeated):
    with connect(cramped) as connection, pytest.raises(ConnectionError):
        connection.sendall(start + repeated * 1_000_000)
    wait_until(lambda: cramped.metric("gridsight_queued_bytes") == 0)


def test_a_client_that_vanishes_with_pipelined_requests_is_no_error(cramped):
    image = photo()
    request = b"POST /v1/detect HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(image), image)
    with connect(cramped) as connection:
        connection.sendall(request * 8)
        connection.recv(1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # closing resets it
    wait_until(lambda: cramped.metric("gridsight_queued_bytes") == 0)
    assert "Traceback" not in cramped.log


def test_a_few_pipelined_requests_are_answered(cramped):
    with connect(cramped) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\n\r\n" * 5 + b"GET /readyz HTTP/1.1\r\nConnection: close\r\n\r\n")
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == 6


def large_photo(seed, size):
    """A JPEG's trailing bytes are ignored, and these look like the start of a request."""
    image = photo(suffix=".jpg", size=(300 + seed, 200))
    return image + (b"GET /docs HTTP/1.1\r\n\r\n" * (size // 22))


@pytest.mark.parametrize("seed", range(6))
def test_bodies_of_any_size_in_any_pieces_keep_their_bounds(cramped, seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 50_000, 82_000, 700_000, 2_200_000]) + rng.randrange(999) for _ in range(8)]
    head = b"POST /v1/detect HTTP/1.1\r\nContent-Length: %d\r\n\r\n"
    stream = b"".join(head % len(image) + image for image in map(large_photo, range(8), sizes))
    stream += b"GET /readyz HTTP/1.1\r\nConnection: close\r\n\r\n"
    with connect(cramped) as connection:
        while stream:
            piece = rng.choice([1, 1000, 60_000, 5_000_000 if seed % 2 else 200_000])
            connection.sendall(stream[:piece])
            stream = stream[piece:]
            time.sleep(rng.choice([0, 0.002]))
        replies = connection.makefile("rb").read()
    assert replies.count(b"HTTP/1.1 ") == replies.count(b"HTTP/1.1 200") == 9
    assert re.findall(rb'"width":(\d+)', replies) == [b"%d" % (300 + number) for number in range(8)]


def test_a_client_that_vanishes_in_a_large_body_leaves_nothing_behind(cramped):
    with start_upload(cramped, 1_000_000, bytes(500_000)):
        wait_until(lambda: cramped.metric("gridsight_queued_bytes") > 500_000)
    wait_until(lambda: cramped.metric("gridsight_queued_bytes") == 0)
