import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from gridsight.gpu.device import is_jetson
from tests.server import serve, wait_until
from tests.service.conftest import detail, photo

FAULTY = [sys.executable, str(Path(__file__).with_name("faulty.py"))]


@pytest.fixture
def faulty(box_model, tmp_path):
    """Starts a cascade that finds a plate in a car, and gives the server and the file that breaks it."""
    fault, settings = tmp_path / "fault", tmp_path / "settings.yaml"
    fault.touch()
    # Batches of one size never free memory, which beside a hung kernel would freeze the interpreter.
    first, second = ({"model": str(box_model), "labels": [label], "max_batch": 1} for label in ("car", "plate"))

    @contextmanager
    def start(backend="cpu", **keys):
        settings.write_text(json.dumps({"models": [{**first, "backend": backend, "cascade": second}], **keys}))
        with serve("--config", settings, env={"FAULT": str(fault)}, program=FAULTY) as server:
            yield server, fault

    return start


def assert_unready_then_gone(server, cause):
    wait_until(lambda: server.http.get("/readyz").status_code == 503)
    assert cause in detail(server.http.get("/healthz"), 503)
    assert server.process.wait(30) == 1
    assert cause in server.log and "Traceback" not in server.log


def test_a_huge_photo_fails_alone_but_a_dead_second_model_ends_the_process(faulty):
    with faulty() as (server, fault):
        assert detail(server.http.post("/v1/detect", content=photo(size=(1600, 1200))), 500) == "out of memory"
        assert len(server.http.post("/v1/detect", content=photo()).json()["detections"]) == 2
        fault.write_text("poisoned plate")
        assert "stopped working: an illegal memory" in detail(server.http.post("/v1/detect", content=photo()), 500)
        assert_unready_then_gone(server, "illegal memory access")


def test_a_dead_device_is_noticed_with_only_triton_clients(faulty, backend):
    size = 3 * 480 * 640 * 4
    tensor = {"name": "input_1", "datatype": "FP32", "shape": [1, 3, 480, 640]}
    head = json.dumps({"inputs": [{**tensor, "parameters": {"binary_data_size": size}}]}).encode()
    with faulty(backend) as (server, fault):
        fault.write_text("poisoned car")
        headers = {"Inference-Header-Content-Length": str(len(head))}
        reply = server.http.post("/v2/models/box/infer", content=head + bytes(size), headers=headers)
        assert reply.status_code == 500 and "stopped working" in reply.json()["error"]
        assert_unready_then_gone(server, "illegal memory access")


def test_a_hung_batch_fails_those_who_wait_and_ends_the_process(faulty, backend):
    with faulty(backend, hang_timeout=1) as (server, fault), ThreadPoolExecutor(4) as clients:
        fault.write_text("hung car")
        replies = [clients.submit(server.http.post, "/v1/detect", content=photo()) for _ in range(4)]
        assert_unready_then_gone(server, "hang_timeout")
        assert all("has hung" in detail(reply.result(), 503) for reply in replies)


takes_all_gpu_memory = pytest.mark.skipif(is_jetson(), reason="a Jetson's GPU memory is the system's")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("breakage", "cause"),
    [("poisoned car", "stopped working"), pytest.param("full car", "out of memory", marks=takes_all_gpu_memory)],
)
def test_a_failed_gpu_fails_those_who_wait_and_ends_the_process(faulty, breakage, cause):
    with faulty("tensorrt") as (server, fault), ThreadPoolExecutor(4) as clients:
        fault.write_text(breakage)
        for reply in clients.map(lambda _: server.http.post("/v1/detect", content=photo()), range(4)):
            assert reply.status_code in (500, 503) and cause in detail(reply, reply.status_code)
        assert_unready_then_gone(server, cause)


@pytest.mark.gpu
@takes_all_gpu_memory
def test_a_photo_too_large_for_the_gpus_free_memory_fails_alone(faulty):
    with faulty("tensorrt") as (server, fault):
        server.http.post("/v1/detect", content=photo()).raise_for_status()
        fault.write_text("full car")
        assert "out of memory" in detail(server.http.post("/v1/detect", content=photo(size=(4000, 3000))), 500)
        assert len(server.http.post("/v1/detect", content=photo()).json()["detections"]) == 2


@pytest.mark.soak
def test_a_frozen_interpreter_is_ended_too(faulty):
    with faulty(hang_timeout=1) as (server, fault), ThreadPoolExecutor(1) as client:
        # The watchdog has looked by the time that the Date header changes.
        date = server.http.get("/readyz").headers["Date"]
        wait_until(lambda: server.http.get("/readyz").headers["Date"] != date)
        fault.write_text("frozen car")
        client.submit(server.http.post, "/v1/detect", content=photo())
        assert server.process.wait(60) == -signal.SIGALRM
        assert "infer_or_break" in server.log
