"""Runs the README's sh and python blocks, but for those that follow a line `<!-- not run: REASON -->`."""

import re
import shutil
import sys

import av
import pytest
from PIL import Image

from tests.programs import attempt, find_program, run, running
from tests.rtsp import free_port
from tests.server import Server

pytestmark = pytest.mark.once

MAX_INSTALL_BYTES = 600e6


def blocks(text, language):
    found = re.findall(rf"^(<!-- not run: .+ -->\n)?```{language}\n(?s:(.*?))^```", text, re.M)
    return [code for excuse, code in found if not excuse]


def add_examples_files(folder, photo):
    (folder / "photos").mkdir()
    for name in ("photo.jpg", "photos/a.jpg", "photos/b.jpg"):
        shutil.copyfile(photo, folder / name)
    with av.open(str(folder / "video.mp4"), "w") as container, Image.open(photo) as picture:
        stream = container.add_stream("libx264", rate=10)
        stream.width, stream.height = size = 640, 360
        for _ in range(10):
            container.mux(stream.encode(av.VideoFrame.from_image(picture.resize(size))))
        container.mux(stream.encode())


def test_a_newcomer_gets_boxes_from_make_serve_and_the_examples_work(clone, env, photo, tmp_path):
    make, port, home, log = find_program("make"), free_port(), tmp_path / "home", tmp_path / "log"
    find_program("curl")
    home.mkdir()
    (home / ".curlrc").write_text("fail\n")
    env = {**env, "HOME": str(home), "UV": "", "PIP_PROGRESS_BAR": "off"}  # most users have only pip
    add_examples_files(clone, photo)
    readme = (clone / "README.md").read_text("utf-8")
    assert "make serve" in readme and "make test" in readme
    readme = readme.replace(":8000", f":{port}")

    command = [make, "serve", f"PYTHON={sys.executable}", f"ARGS=--port {port}"]
    with running(command, log, cwd=clone, env=env) as process:
        server = Server(process, log)
        server.wait_until_ready()
        with server.http:
            found = server.http.post("/v1/detect", content=photo.read_bytes()).raise_for_status().json()
        assert "plate" in [detection["label"] for detection in found["detections"]]

        assert "Building wheel for" not in server.log
        assert not re.search(r"nvidia|cuda|tensorrt", run(clone / ".venv/bin/pip", "list", env=env), re.I)
        assert sum(path.lstat().st_size for path in (clone / ".venv").rglob("*")) < MAX_INSTALL_BYTES

        script = re.sub(r"^make (serve|test)\b.*", "", "".join(blocks(readme, "sh")), flags=re.M)
        run("sh", "-exc", script, cwd=clone, env=env)
        for code in blocks(readme, "python"):
            run(clone / ".venv/bin/python", "-c", code, cwd=clone, env=env)


def test_blocks_are_run_unless_excused():
    text = "```sh\na\nb\n```\n<!-- not run: endless -->\n```sh\nc\n```\n```yaml\nd\n```\n```sh\ne\n```\n"
    assert blocks(text, "sh") == ["a\nb\n", "e\n"]


@pytest.mark.parametrize("arguments", [[], ["--editable"], ["--target", "tpu", "venv"], ["--typo", "venv"]])
def test_the_install_script_refuses_wrong_usage(clone, arguments):
    result = attempt("sh", "deploy/install.sh", *arguments, cwd=clone)
    assert result.returncode == 2 and "usage:" in result.stderr
    assert not (clone / "venv").exists()


def test_a_second_install_keeps_the_environments_python(clone, env, tmp_path):
    """As in `make serve PYTHON=python3.12`, and then `make test`. `true` stands in for the installer."""
    for python in (sys.executable, "another-python"):
        variables = {**env, "UV": "true", "PYTHON": python}
        run("sh", "deploy/install.sh", "--target", "cpu", tmp_path / "venv", cwd=clone, env=variables)
    assert run(tmp_path / "venv/bin/python", "-c", "import sys; print(sys.version)").strip() == sys.version
