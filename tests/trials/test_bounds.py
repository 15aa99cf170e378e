"""Input at and past each stated limit is dealt with quickly, in little memory, and with a clear answer."""

import gzip
import json
import multiprocessing
import re
import resource
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from gridsight.core.errors import GridsightError
from gridsight.media.photos import Photo
from tests.engines.test_photos import png
from tests.events.parts import serve_events, zone
from tests.trials.bombs import BOMBS, PNG
from tests.trials.readers import READERS
from tests.trials.text_bombs import TEXT_BOMBS

MB = 1 << 20
# Several times what any case needs, and a fraction of what a reader that gives in would take.
SECONDS, SPARE_MEMORY = 5, 500 * MB


@contextmanager
def _caps():
    """Past the time, the kernel ends the process; past the memory, an allocation fails."""
    allowed = {
        resource.RLIMIT_AS: psutil.Process().memory_info().vms + SPARE_MEMORY,
        resource.RLIMIT_CPU: int(time.process_time()) + 1 + SECONDS,
    }
    before = {kind: resource.getrlimit(kind) for kind in allowed}
    try:
        for kind, most in allowed.items():
            resource.setrlimit(kind, (most, before[kind][1]))
        yield
    finally:
        for kind, limits in before.items():
            resource.setrlimit(kind, limits)


def _outcome(read, *arguments):
    with _caps():
        try:
            read(*arguments)
        except GridsightError as error:
            return str(error)
    return "accepted"


def _photo_outcome(name, size):
    return _outcome(lambda data: Photo(data).decode(), BOMBS[name][1](size))


def _text_outcome(name, folder):
    reader, _, make = TEXT_BOMBS[name]
    return _outcome(READERS[reader].read, make().encode(), folder)


@pytest.fixture(scope="module")
def capped():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        yield lambda *call: child.submit(*call).result()


@pytest.mark.parametrize("size", [8 * MB, pytest.param(63 * MB, marks=pytest.mark.soak)])
@pytest.mark.parametrize("name", BOMBS)
def test_a_photo_costs_no_more_than_its_pixels_and_bytes(capped, name, size):
    assert BOMBS[name][0] in capped(_photo_outcome, name, size)


@pytest.mark.parametrize("name", TEXT_BOMBS)
def test_text_costs_no_more_than_its_bytes(capped, tmp_path, name):
    assert TEXT_BOMBS[name][1] in capped(_text_outcome, name, tmp_path)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bounds")
    env = {"GRIDSIGHT_STATE_DIR": str(folder), "GRIDSIGHT_MAX_BODY_MB": "8"}
    with serve_events(folder, {}, [{"id": "door", "loop": False}], env=env) as server:
        yield server
        assert "Traceback" not in server.log and server.http.post("/v1/detect", content=PNG).status_code == 200


def _peak_memory(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) << 10


def refusal(server, method, path, status, **request):
    process = psutil.Process(server.process.pid)
    seconds, memory = sum(process.cpu_times()[:2]), _peak_memory(process)
    reply = server.http.request(method, path, **request)
    assert reply.status_code == status and len(reply.content) < 10_000, reply.text[:500]
    assert sum(process.cpu_times()[:2]) - seconds < SECONDS and _peak_memory(process) - memory < SPARE_MEMORY
    return reply.text


@pytest.fixture(scope="module")
def packed_zeros():
    """Of 1 GiB."""
    packer = zlib.compressobj(9, wbits=-15)
    blocks = (packer.compress(bytes(MB)) + packer.flush(zlib.Z_FULL_FLUSH)) * 1024
    return {"gzip": gzip.compress(b"")[:10] + blocks, "deflate": zlib.compress(b"")[:2] + blocks}


@pytest.mark.once
def test_every_route_that_takes_a_body_bounds_it(service, packed_zeros):
    routes = [
        (method, path.format(id="door", name="red", model="red"))
        for path, operations in service.http.get("/openapi.json").json()["paths"].items()
        for method, operation in operations.items()
        if "requestBody" in operation
    ]
    assert len(routes) >= 6
    for route in routes:
        assert "limit" in refusal(service, *route, 413, content=bytes(8 * MB + 1))
        for encoding, bomb in packed_zeros.items():
            assert "limit" in refusal(service, *route, 413, content=bomb, headers={"Content-Encoding": encoding})
        assert "gzip" in refusal(service, *route, 415, content=b"a", headers={"Content-Encoding": "gzip, gzip"})


def _zones(*zones):
    return "PUT", "/v1/streams/door/regions", {"json": {"zones": zones}}


def _infer(**tensor):
    inputs = [{"name": "input_1", "datatype": "FP32", "shape": [1, 3, 480, 640], **tensor}]
    return "POST", "/v2/models/red/infer", {"content": json.dumps({"inputs": inputs}, separators=",:")}


def _upload(**request):
    return "POST", "/v1/detect", request


def _camera(**request):
    return "POST", "/v1/streams", request


# No camera here has a source, so none could be started.
PAST_A_LIMIT = {
    "pixels": (lambda: _upload(content=png(12_000, 11_000)), 413, "128 megapixels"),
    "side": (lambda: _upload(content=png(65_536, 1)), 413, "128 megapixels"),
    "chunks": (lambda: _upload(content=BOMBS["png-empty-chunks-last"][1](7 * MB)), 413, "100,000 chunks"),
    "form-parts": (lambda: _upload(files=[("a", b"")] * 33), 400, "count"),
    "form-header": (lambda: _upload(files={"a" * MB: PNG}), 400, "header"),
    "form-field": (lambda: _upload(files={"image": PNG}, data={"model": "a" * MB}), 404, "model"),
    "form-type": (lambda: _upload(content=b"a", headers={"Content-Type": 'a; b="' + "\\" * 60_000}), 400, "not a JPEG"),
    "header": (lambda: _upload(headers={"Cookie": "a" * 300_000}), 431, "64 KiB"),
    "camera": (lambda: _camera(json={"id": "a" * 16_384}), 413, "16 KiB"),
    "camera-id": (lambda: _camera(json={"id": "a" * 65}), 400, "1 to 64"),
    "deep-camera": (lambda: _camera(content="[" * 8000 + "]" * 8000), 400, "must be JSON"),
    "zones": (lambda: _zones(*(zone(str(number)) for number in range(33))), 400, "at most 32"),
    "zone-name": (lambda: _zones(zone("a" * 65)), 400, "at most 64"),
    "corners": (lambda: _zones({"name": "a", "points": [[0, 1]] * 30_000}), 400, "at most 64"),
    "regions": (lambda: _zones({"name": "a", "points": [[0, 1]] * 500_000}), 413, "256 KiB"),
    "wrong-classes": (lambda: _zones({**zone("a"), "classes": [0] * 80_000}), 400, "and 79990 more"),
    "events": (lambda: ("GET", "/v1/events?limit=1001", {}), 400, "1000"),
    "values": (lambda: ("POST", "/v2/models/red/infer", {"content": "[" * 5_000_001}), 413, "5000000 values"),
    "batch": (lambda: _infer(shape=[1 << 60, 3, 480, 640], data=[0]), 400, "finite numbers"),
    "tensor-name": (lambda: _infer(name="a" * 7 * MB), 400, "the model has input_1"),
}


@pytest.mark.once
@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_request_past_a_limit_is_told_which(service, name):
    make, status, cause = PAST_A_LIMIT[name]
    method, path, request = make()
    assert cause in refusal(service, method, path, status, **request)
