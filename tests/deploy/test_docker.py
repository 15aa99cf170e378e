"""What can be checked without a Docker engine."""

import base64
import json
import os
import re
import socket
import sys

import pytest

from tests.programs import CHECKOUT, attempt, find_program, running
from tests.rtsp import free_port
from tests.server import wait_until

BACKENDS = {"cpu": "cpu", "gpu": "tensorrt", "jetpack6": "tensorrt", "jetpack5": "tensorrt"}


def compose_config(**variables):
    command = [find_program("docker-compose"), "--env-file", os.devnull, "config", "--format", "json"]
    return attempt(*command, cwd=CHECKOUT, env=variables)


def test_every_image_starts_alike_from_a_pinned_base_and_xaviers_is_the_default():
    text = (CHECKOUT / "Dockerfile").read_text()
    stages = dict(re.findall(r"^FROM \S+ AS (\S+)\n(.*?)(?=^FROM|\Z)", text, re.M | re.S))
    assert list(stages)[-1] == "jetpack5"
    assert len({stages[target].partition("USER gridsight\n")[2].strip() for target in BACKENDS} - {""}) == 1
    for target, backend in BACKENDS.items():
        assert re.search(rf"^ARG {target.upper()}_BASE=\S+:r?\d+\.\d+", text, re.M)
        assert f"GRIDSIGHT_BACKEND={backend}" in stages[target]
        assert "USER gridsight\n" in stages[target]
        assert re.search(rf"build-image.sh \w+ {target}\b", stages[f"{target}-build"])


def test_compose_has_no_default_password():
    result = compose_config()
    assert result.returncode and "RTSP_PASSWORD" in result.stderr


def test_compose_restarts_rotates_logs_and_mounts_files_that_exist():
    services = json.loads(compose_config(RTSP_PASSWORD="secret").stdout)["services"]
    assert (services["gridsight"]["runtime"], services["gridsight"]["build"]["target"]) == ("nvidia", "jetpack5")
    assert not services["gridsight"]["environment"]["GRIDSIGHT_API_KEY"]
    for service in services.values():
        assert service["restart"] == "unless-stopped"
        assert service["logging"]["options"]["max-size"]
        assert all((CHECKOUT / each["source"]).exists() for each in service["volumes"] if each["type"] == "bind")


@pytest.mark.parametrize("through_compose", [True, False])
def test_mediamtx_admits_only_the_login_that_compose_gives_it(tmp_path, through_compose):
    variables = json.loads(compose_config(RTSP_PASSWORD="secret").stdout)["services"]["mediamtx"]["environment"]
    port, log = free_port(), tmp_path / "log"
    env = {"MTX_RTSPADDRESS": f"127.0.0.1:{port}", "MTX_HLSADDRESS": f"127.0.0.1:{free_port()}"}
    sdp = "v=0\r\ns=x\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:0\r\n"

    def status(method, login):
        head = f"{method} rtsp://127.0.0.1:{port}/{method} RTSP/1.0\r\nCSeq: 1\r\n"
        if login:
            head += f"Authorization: Basic {base64.b64encode(login).decode()}\r\n"
        with socket.create_connection(("127.0.0.1", port), 30) as client:
            client.sendall(f"{head}Content-Type: application/sdp\r\nContent-Length: {len(sdp)}\r\n\r\n{sdp}".encode())
            return int(client.recv(4096).split()[1])

    command = [find_program("mediamtx"), CHECKOUT / "deploy/mediamtx.yml"]
    with running(command, log, cwd=tmp_path, env={**env, **(variables if through_compose else {})}):
        wait_until(lambda: "[HLS] listener opened" in log.read_text(), what=log.read_text)
        assert log.read_text().count("listener opened") == 2
        assert [status("ANNOUNCE", None), status("DESCRIBE", None)] == [401, 401]
        assert status("ANNOUNCE", b"gridsight:secret") == (200 if through_compose else 401)
        if through_compose:
            assert status("DESCRIBE", b"gridsight:secret") == 404  # let in, and nothing is published there
            assert status("ANNOUNCE", b"gridsight:wrong") == 401


def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    unit = (CHECKOUT / "deploy/gridsight.service").read_text().replace("/opt/gridsight", sys.prefix)
    (tmp_path / "gridsight.service").write_text(unit)
    result = attempt(find_program("systemd-analyze"), "verify", tmp_path / "gridsight.service")
    assert result.returncode == 0 and "gridsight" not in result.stderr, result.stderr
