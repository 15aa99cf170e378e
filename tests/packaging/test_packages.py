import json
import re
import shutil
import sys
import tarfile
import zipfile

import pytest
from uv import find_uv_bin

from tests.programs import CHECKOUT, run, running
from tests.server import Server

pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def built(clone, tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    stale = clone / "gridsight/kernels/compiled"
    stale.mkdir()
    (stale / "cluster-sm_90.cubin").touch()
    uv("build", "--python", sys.executable, "--out-dir", folder, clone)
    shutil.rmtree(stale)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


def uv(*words):
    return run(find_uv_bin(), *words)


def test_both_packages_carry_every_file_of_the_package_and_no_machine_code(clone, built):
    expected = {path.relative_to(clone).as_posix() for path in (clone / "gridsight").rglob("*") if path.is_file()}
    assert {
        "gridsight/kernels/cluster.cu",
        "gridsight/service/web/index.html",
        "gridsight/models/builtin.onnx",
    } < expected
    with tarfile.open(built[0]) as sdist, zipfile.ZipFile(built[1]) as wheel:
        for names in ([name.partition("/")[2] for name in sdist.getnames()], wheel.namelist()):
            assert {name for name in names if name.startswith("gridsight/")} == expected
            assert any(name.endswith("LICENSE") for name in names)
    assert built[1].name.endswith("-py3-none-any.whl")


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_detect_and_serve_work_outside_the_checkout(origin, clone, built, env, photo, tmp_path):
    venv, log = tmp_path / "venv", tmp_path / "log"
    uv("venv", "--python", sys.executable, venv)
    uv("pip", "install", "--python", venv, built[1] if origin == "wheel" else f"git+{clone.as_uri()}")
    program = venv / "bin/gridsight"
    with running([program, "serve", "--port", 0], log, cwd=tmp_path, env=env) as process:
        found = json.loads(run(program, "detect", photo, cwd=tmp_path, env=env))["detections"]
        assert "plate" in [detection["label"] for detection in found]
        server = Server(process, log)
        server.wait_until_ready()
        with server.http:
            assert server.http.post("/v1/detect", content=photo.read_bytes()).json()["detections"] == found
            assert "<html" in server.http.get("/").raise_for_status().text


@pytest.mark.parametrize(
    ("image", "python", "machine", "glibc"),
    [("jetpack5", "3.8", "aarch64", 31), ("jetpack6", "3.10", "aarch64", 35), ("gpu", "3.12", "x86_64", 39),
     ("cpu", "3.11", "x86_64", 36)],
)  # fmt: skip
def test_an_images_pins_cover_the_dependencies_with_wheels(image, python, machine, glibc, tmp_path):
    """If it fails after a change of dependencies, run `make pins`."""
    pins = CHECKOUT / f"deploy/pins/{image}.txt"
    resolved = uv(
        *("pip", "compile", CHECKOUT / "pyproject.toml", "--constraint", pins, "--no-header", "--no-annotate"),
        *("--python-version", python, "--python-platform", f"{machine}-manylinux_2_{glibc}"),
        "--only-binary=:all:",
    )
    assert resolved and set(resolved.split()) <= set(pins.read_text().split())


def test_pip_finds_xaviers_pins_as_wheels(tmp_path):
    wheels = re.sub(r"pycuda==.*", "", (CHECKOUT / "deploy/pins/jetpack5.txt").read_text()).split()
    platforms = [f"--platform=manylinux{tag}_aarch64" for tag in ("2014", *(f"_2_{minor}" for minor in range(17, 32)))]
    pip = ("tool", "run", "--python", sys.executable, "pip", "download", "--no-deps", "--dest", tmp_path)
    uv(*pip, "--only-binary=:all:", "--python-version=3.8", *platforms, *wheels)
    assert len(list(tmp_path.glob("*.whl"))) == len(wheels)
