"""kill -9 at any step of a write: it starts again, and has all that it acknowledged."""

import json
import os
import random
import shutil
import signal
import sqlite3
import sys
import threading
import time
from contextlib import closing, suppress
from http.server import ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

import gridsight.kernels
from gridsight.core.files import damaged_path, write_atomically
from gridsight.gpu.compiler import cubin
from gridsight.pipeline.camera_store import CameraStore, Stored
from gridsight.pipeline.events.store import New, Store
from gridsight.settings.camera import CameraSettings
from gridsight.settings.events import EventSettings
from tests.caffe.seeded import layer, source, write_pair
from tests.configs.conftest import Mirror
from tests.evaluation.test_command import TILES, write_tiles
from tests.events.parts import stored, webhook, write_visit, zone
from tests.kernels.test_compile import compile_or_skip
from tests.programs import CHECKOUT, attempt, run, running
from tests.server import GRIDSIGHT, wait_until
from tests.stubs import write_one_box_model
from tests.trials.board import Board, assert_delivered, pictures_in, preloadable

KILLED = -signal.SIGKILL
soak = pytest.mark.soak


class Steps:
    """Kills a process at its n-th change to a file under `folder`."""

    def __init__(self, library, folder):
        self._library, self.folder, self._log = library, folder, folder.with_name("steps")

    def env(self, fatal=0):
        self._log.write_text("")
        own = {"LD_PRELOAD": self._library, "STEPS_UNDER": self.folder, "STEPS_LOG": self._log, "KILL_AT_STEP": fatal}
        return {**os.environ, **{name: str(value) for name, value in own.items()}}

    def taken(self):
        return [line.split("\t") for line in self._log.read_text().splitlines()]

    def assert_synced_in_order(self):
        """What a power cut needs: a file is synced before it gets its name, and its folder after."""
        steps, unsynced = self.taken(), set()
        assert any(call == "rename" for call, _, _ in steps)
        for place, (call, path, target) in enumerate(steps):
            if call == "write":
                unsynced.add(path)
            elif call == "sync":
                unsynced.discard(path)
            elif call == "rename":
                assert path not in unsynced and ["sync", str(Path(target).parent), ""] in steps[place:], target

    def kill_at_each(self, command, prepare, check):
        """`prepare` fills an empty folder. `check` comes after each kill, and must leave nothing half-written."""

        def afresh(fatal):
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir()
            prepare()
            return attempt(*command, env=self.env(fatal))

        whole = afresh(0)
        assert whole.returncode == 0, whole.stderr
        self.assert_synced_in_order()
        count = len(self.taken())
        for step in range(1, count + 1):
            assert afresh(step).returncode == KILLED
            check()
            assert not self.leftovers(), step
        print(f"killed at each of {count} steps")

    def leftovers(self):
        return list(self.folder.rglob("*.partial"))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return preloadable("kill_at_step", tmp_path_factory.mktemp("library"))


@pytest.fixture
def steps(library, tmp_path, monkeypatch):
    monkeypatch.setenv("GRIDSIGHT_CACHE_DIR", str(tmp_path / "disk/cache"))
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT), prepend=os.pathsep)
    return Steps(library, tmp_path / "disk")


def python(code, *arguments):
    return [sys.executable, "-c", f"import sys; from pathlib import Path\n{code}", *arguments]


class Ledger:
    """What the service has acknowledged. The one change that got no answer may have been made or not."""

    def __init__(self, board, rng):
        self._board, self._rng = board, rng
        self.key, self.events, self.changes = None, {}, 0
        self._zones = self._if_made = {"door": "step"}

    def check(self):
        board = self._board
        key = (board.disk / "state/api-key").read_text().strip()
        assert self.key in (None, key)
        self.key, board.http.headers["Authorization"] = key, f"Bearer {key}"
        zones = {each["id"]: next(iter(each.get("zones") or [None])) for each in board.get("/v1/streams")["streams"]}
        assert zones in (self._zones, self._if_made)
        self._zones = self._if_made = zones
        assert not board.get("/v1/events/status")["error"]
        before = dict(self.events)
        now = self.read_events()
        assert all(now.get(sequence) == event for sequence, event in before.items() if sequence >= min(now, default=0))
        assert now.keys() >= before.keys() or board.get("/v1/events/status")["bytes"] > 800_000

    def read_events(self):
        now = {event["sequence"]: event for event in stored(self._board)}
        self.events.update(now)
        return now

    def change(self):
        http, id, name = self._board.http, self._rng.choice(["door", *"abcd"]), f"zone{self.changes}"
        self._if_made = {**self._zones, id: name}
        if id not in self._zones:
            reply = http.post("/v1/streams", json={"id": id, "source": self._board.dead_source, "zones": [zone(name)]})
        elif id == "door" or self._rng.random() < 0.5:
            reply = http.put(f"/v1/streams/{id}/regions", json={"zones": [zone(name)]})
        else:
            del self._if_made[id]
            reply = http.delete(f"/v1/streams/{id}")
        reply.raise_for_status()
        self._zones, self.changes = self._if_made, self.changes + 1


def work_until_killed(board, ledger, env, seconds=None):
    with board.started("--auth", "key", env=env), suppress(httpx.TransportError):
        timer = threading.Timer(seconds or 120, board.process.kill)
        if board.comes_up():
            timer.start()
            try:
                ledger.check()
                while True:
                    ledger.change()
                    ledger.read_events()
                    time.sleep(0.1)
            finally:
                timer.cancel()
    assert board.process.returncode == KILLED, board.log.read_text()


def assert_recovers(board, ledger, hook, steps):
    with board.started("--auth", "key", env=steps.env()):
        assert board.comes_up(), board.log.read_text()
        ledger.check()
        for _ in range(3):
            ledger.change()
        newest = max(ledger.events, default=0)
        wait_until(lambda: max(ledger.read_events(), default=0) > newest)
        assert_delivered([event for _, event in sorted(ledger.events.items())], hook)
        assert board.stop() == 0
    steps.assert_synced_in_order()
    assert not steps.leftovers() and not list(board.disk.rglob("*.damaged"))
    assert all(path.stat().st_size for path in board.segments())
    with closing(sqlite3.connect(board.disk / "state/events.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.once
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kills", [2, pytest.param(100, marks=soak)])
def test_the_service_is_killed_at_random(tmp_path, steps, kills):
    rng = random.Random(0)
    with webhook() as hook:
        board = Board(tmp_path, hook, max_mb=1)
        ledger = Ledger(board, rng)
        for number in range(kills):
            if number % 2:  # anywhere, also between a write and its reply
                work_until_killed(board, ledger, None, rng.uniform(0.1, 3))
            else:
                work_until_killed(board, ledger, steps.env(rng.randint(20, 200)))
            assert len(steps.leftovers()) <= 1
        assert_recovers(board, ledger, hook, steps)
    playing = 0
    for path in board.segments():
        with suppress(Exception):  # the kill may have come halfway through a segment's first write
            playing += pictures_in(path) > 0
    assert playing >= 0.8 * len(board.segments())
    oldest = Store(board.disk / "state/events.db", EventSettings()).find({}, 1, oldest_first=True)[0]["sequence"]
    assert kills < 100 or oldest > 1, "nothing was pruned"
    print(f"{ledger.changes} changes, {len(ledger.events)} events, {playing} of {len(board.segments())} segments play")


@soak
@pytest.mark.timeout(3600)
def test_the_first_start_is_killed_at_each_step(tmp_path, steps):
    with webhook() as hook:
        board = Board(tmp_path, hook)
        for step in range(1, 1000):
            shutil.rmtree(board.disk)
            board.disk.mkdir()
            ledger = Ledger(board, random.Random(step))
            work_until_killed(board, ledger, steps.env(step))
            is_past_the_start = any(path.endswith("events.db-wal") for _, path, _ in steps.taken())
            assert_recovers(board, ledger, hook, steps)
            if is_past_the_start:
                break
    print(f"killed at each of {step} steps")


def test_half_written_files_do_not_pile_up_and_a_live_writers_is_spared(steps):
    path = steps.folder / "file"
    write_atomically(path, b"old")
    command = python("from gridsight.core.files import *; write_atomically(Path(sys.argv[1]), b'new')", path)
    for _ in range(2):
        assert attempt(*command, env=steps.env(len(steps.leftovers()) + 1)).returncode == KILLED
        assert path.read_bytes() == b"old" and len(steps.leftovers()) == 1
    failures = []

    def write_often(number):
        try:
            for _ in range(30):
                write_atomically(path, bytes([number]) * 9999)
        except OSError as error:
            failures.append(error)

    threads = [threading.Thread(target=write_often, args=[number]) for number in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert not failures and list(steps.folder.iterdir()) == [path] and len(set(path.read_bytes())) == 1


@pytest.mark.parametrize(
    "damage", [b"", bytes(300), b'{"version": 1, "cameras": [{"cam', b"\x9c\x01stale blocks"], ids=len
)
def test_a_damaged_camera_list_loses_no_camera_and_is_kept(tmp_path, damage):
    store = CameraStore(tmp_path / "cameras.json")
    for id in "ab":
        with store.editing() as content:
            content.cameras[id] = Stored(camera=CameraSettings(id=id, source="rtsp://127.0.0.1:1/"))
        store.path.write_bytes(damage)
    assert list(store.read().cameras) == ["a", "b"] and damaged_path(store.path).read_bytes() == damage
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    assert not store.read().cameras


WRITE_EVENTS = """
import sqlite3
from gridsight.pipeline.events.store import Store, EventSettings
store = Store(Path(sys.argv[1]), EventSettings())
try:
    store.write([]), store.find({}, 1000)
except sqlite3.DatabaseError:
    store.write([])
"""


@soak
def test_mending_the_database_is_killed_at_each_step(steps):
    path = steps.folder / "events.db"

    def prepare():
        with closing(Store(path, EventSettings())) as store:
            store.write([New({"camera": "door", "kind": f"kind{number}"}, time.time()) for number in range(10)])
        path.write_bytes(path.read_bytes().replace(b'"kind3"', bytes(7)))

    def check():
        run(*python(WRITE_EVENTS, path))
        assert len(Store(path, EventSettings()).find({}, 99)) == 9 and b'"kind":\0' in damaged_path(path).read_bytes()

    steps.kill_at_each(python(WRITE_EVENTS, path), prepare, check)


@soak
def test_a_download_is_killed(steps, tmp_path, monkeypatch):
    model = write_one_box_model(tmp_path / "stub.onnx", classes=4).read_bytes()
    command = [*GRIDSIGHT, "inspect", "dashcamnet"]

    def check():
        assert all(path.read_bytes() == model for path in steps.folder.rglob("*.onnx"))
        run(*command)
        assert [path.read_bytes() for path in steps.folder.rglob("*.onnx")] == [model]

    class Stalling(Mirror):
        def finish(self):
            if mirror.cut_at and "blob" in self.path:
                halfway.set()
                killed.wait(60)
            super().finish()

    halfway, killed = threading.Event(), threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Stalling) as mirror:
        mirror.files, mirror.requests = {"resnet18_dashcamnet_pruned.onnx": model}, []
        mirror.cut_at, mirror.states_length = len(model) // 2, True
        monkeypatch.setenv("GRIDSIGHT_NGC_URL", f"http://127.0.0.1:{mirror.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        try:
            with running(command, tmp_path / "log") as process:
                assert halfway.wait(60)
                process.kill()
            mirror.cut_at = None
            killed.set()
            check()
            steps.kill_at_each(command, lambda: None, check)
        finally:
            mirror.shutdown()


KERNEL = Path(gridsight.kernels.__file__).with_name("preprocess.cu")


@soak
def test_compiling_is_killed_at_each_step(steps):
    code = "from gridsight.gpu.compiler import cubin; print(cubin(Path(sys.argv[1]), 'sm_87').hex())"
    whole = run(*python(code, KERNEL))

    def check():
        assert run(*python(code, KERNEL)) == whole

    steps.kill_at_each(python(code, KERNEL), lambda: None, check)


def test_a_damaged_kernel_is_compiled_again(steps, tmp_path):
    source = tmp_path / "tiny.cu"
    source.write_text("__global__ void kernel() {}")
    whole = compile_or_skip(source, "sm_87")
    for damage in (b"", bytes(len(whole)), whole):
        cubin.cache_clear()
        assert cubin(source, "sm_87") == whole
        (cached,) = steps.folder.rglob("*.cubin")
        cached.write_bytes(damage)


@soak
def test_convert_is_killed_at_each_step(steps, tmp_path):
    convolution = layer("Convolution", "convolution_param { num_output: 2 kernel_size: 1 }")
    weights, _ = write_pair(tmp_path, source(1, 3, 8, 8) + convolution)
    output = steps.folder / "net.onnx"
    command = [*GRIDSIGHT, "convert", tmp_path / "net.prototxt", weights, "--output", output]
    run(*command)
    whole = output.read_bytes()

    def check():
        assert output.read_bytes() in (b"an earlier one", whole)
        run(*command)
        assert output.read_bytes() == whole

    steps.kill_at_each(command, lambda: output.write_bytes(b"an earlier one"), check)


@soak
def test_tuning_is_killed_at_each_step(steps, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tiles(20)
    tuned, report = steps.folder / "tuned.yaml", steps.folder / "report"
    command = [*GRIDSIGHT, "eval", "data", *TILES, "--worst", 1, "--output", report]
    run(*command, "--tune", tuned)
    whole = tuned.read_text()

    def check():
        run(*command, *(["--config", tuned] if tuned.exists() else ["--tune", tuned]))
        assert tuned.read_text() == whole and json.loads((report / "report.json").read_text())

    steps.kill_at_each([*command, "--tune", tuned], lambda: None, check)


@soak
def test_detect_is_killed_at_each_step(steps, tmp_path):
    lines, video = steps.folder / "results.jsonl", steps.folder / "out.mp4"
    model, clip = write_one_box_model(tmp_path / "m.onnx"), write_visit(tmp_path / "visit.mp4")
    command = [*GRIDSIGHT, "detect", clip, "--model", model, "--backend", "cpu", "-o", lines, "--annotate", video]
    run(*command, env=steps.env())
    whole = lines.read_text()
    for step in range(1, len(steps.taken()) + 1):
        assert attempt(*command, env=steps.env(step)).returncode == KILLED
        assert whole.startswith(lines.read_text())
    run(*command)
    assert lines.read_text() == whole and pictures_in(video) == 10 and len(list(steps.folder.iterdir())) == 2


@pytest.mark.gpu
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("each_step", [False, pytest.param(True, marks=soak)])
def test_an_engine_build_is_killed(steps, tmp_path, each_step):
    code = (
        "import logging, numpy, gridsight; logging.basicConfig(level='INFO');"
        "print(len(gridsight.Detector(sys.argv[1], backend='tensorrt')(numpy.zeros((9, 9), 'uint8'))))"
    )
    command = python(code, write_one_box_model(tmp_path / "m.onnx"))

    def check():
        assert run(*command).split()[-1] == "1"
        assert "building the" not in attempt(*command).stderr

    with running(command, tmp_path / "log") as process:
        wait_until(lambda: "building the" in (tmp_path / "log").read_text(), 300)
        process.kill()  # it holds the lock
    check()
    if each_step:
        steps.kill_at_each(command, lambda: None, check)
