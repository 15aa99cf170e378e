import os
import socket
import subprocess

import pytest

from tests.server import GRIDSIGHT, serve, wait_until
from tests.service.conftest import detail, photo, start_upload


@pytest.fixture
def loading(box_model, tmp_path):
    """A server whose load lasts until its labels are written."""
    labels = tmp_path / "labels.txt"
    os.mkfifo(labels)
    with serve("--model", box_model, "--backend", "cpu", "--labels", labels, ready=False) as server:
        yield server, labels


def test_probes_answer_during_a_load_and_sigterm_finishes_accepted_work(loading):
    server, labels = loading
    assert server.http.get("/healthz").status_code == 200
    assert "loading" in detail(server.http.get("/readyz"), 503)
    assert server.http.post("/v1/detect", content=photo()).headers["Retry-After"] == "5"
    labels.write_text("cat\n")
    wait_until(lambda: server.http.get("/readyz").status_code == 200)

    image = photo()
    with start_upload(server, len(image), image[:10]) as accepted, start_upload(server, 100, b"stalls") as stalled:
        wait_until(lambda: server.metric("gridsight_queued_bytes") > 2 * 32768)
        server.process.terminate()
        wait_until(lambda: not is_listening(server.port))
        accepted.sendall(image[10:])
        assert b'"label":"cat"' in accepted.makefile("rb").read()
        assert stalled.recv(4096).startswith(b"HTTP/1.1 503")
    assert server.process.wait(30) == 0
    assert "Traceback" not in server.log


def test_a_models_file_name_need_not_be_utf8(box_model, tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.onnx")
    path.write_bytes(box_model.read_bytes())
    with serve("--model", path, "--backend", "cpu") as server:
        assert server.http.get("/v1/models").json()["models"][0]["name"] == "caf?"
        assert server.http.post("/v1/detect", content=photo()).status_code == 200


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_sigterm_does_not_wait_for_a_load(loading):
    assert loading[0].stop() == 0


def test_a_model_that_fails_ends_the_process(tmp_path):
    (tmp_path / "broken.onnx").write_text("not a model")
    with serve("--model", tmp_path / "broken.onnx", ready=False) as server:
        assert server.process.wait(60) == 1
        assert "broken.onnx is not a whole ONNX file" in server.log and "Traceback" not in server.log


def test_a_port_in_use_is_explained(server):
    done = subprocess.run([*GRIDSIGHT, "serve", "--port", str(server.port)], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "--port" in done.stderr and "Traceback" not in done.stderr
