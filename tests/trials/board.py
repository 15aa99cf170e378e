"""An unattended service that stores all it can, for trials of its disk, its power and its clock."""

import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import av
import httpx
import yaml

from tests.events.parts import write_visit, zone
from tests.programs import find_program, run, running
from tests.rtsp import free_port
from tests.server import GRIDSIGHT, wait_until
from tests.stubs import write_red_model


def preloadable(name, folder):
    """Compiles the C file of that name beside this one."""
    library = folder / f"{name}.so"
    run(find_program("gcc"), "-shared", "-fPIC", "-o", library, Path(__file__).with_name(f"{name}.c"), "-ldl")
    return library


class Board:
    """The camera `door` repeats a visit to a zone, and is recorded. All that the service writes is under `disk`."""

    def __init__(self, folder, hook, cameras=(), **events):
        self.disk, self.log = folder / "disk", folder / "log"
        self.disk.mkdir()
        self._settings = folder / "settings.yaml"
        self.dead_source = f"rtsp://127.0.0.1:{hook.server_port}/none"
        model = {"model": str(write_red_model(folder / "red.onnx")), "labels": ["red"], "threshold": 0.5}
        door = {
            "id": "door",
            "source": str(write_visit(folder / "visit.mp4")),
            "loop": True,
            "zones": [zone("step")],
            "outputs": {"record": {"directory": str(self.disk / "video"), "segment_seconds": 2}, "max_side": 320},
        }
        settings = {
            "models": [{**model, "filter": "nearest", "backend": "cpu"}],
            "cameras": [door, *cameras],
            "events": {"receivers": [{"name": "hook", "url": hook.url}], **events},
        }
        self._settings.write_text(yaml.safe_dump(settings))

    @contextmanager
    def started(self, *arguments, prefix=(), env=None):
        """It may not be ready yet. `process` and `http` are then its own."""
        port = free_port()
        places = {"GRIDSIGHT_STATE_DIR": "state", "GRIDSIGHT_CACHE_DIR": "cache", "TMPDIR": ""}
        env = {**os.environ, **(env or {}), **{name: str(self.disk / place) for name, place in places.items()}}
        command = [*prefix, *GRIDSIGHT, "serve", "--config", self._settings, "--port", port, *arguments]
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
        with running(command, self.log, env=env) as self.process, client as self.http:
            yield self

    def comes_up(self):
        """False if the process ends first."""

        def is_ready():
            with suppress(httpx.TransportError):
                return self.http.get("/readyz").is_success

        wait_until(lambda: self.process.poll() is not None or is_ready(), 120)
        return self.process.poll() is None

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def recording(self):
        return self.get("/v1/streams/door")["outputs"]["record"]

    def segments(self, root="/"):
        return sorted(Path(f"{root}{self.disk}/video/door").glob("*.mp4"))

    def stop(self):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(30)


def pictures_in(path):
    """Raises if any is damaged."""
    with av.open(str(path)) as container:
        return sum(1 for _ in container.decode(video=0))


def assert_delivered(events, hook):
    """Each at least once, and the first copies in order."""
    ids = [event["id"] for event in events]
    wait_until(lambda: not ids or any(event["id"] == ids[-1] for event in list(hook.events)))
    assert [id for id in dict.fromkeys(event["id"] for event in list(hook.events)) if id in set(ids)] == ids
