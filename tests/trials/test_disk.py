"""A full or read-only disk: a small tmpfs, in a mount namespace of the test's own."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.events.parts import event_status, stored, webhook, write_visit, zone
from tests.outputs.scene import wait_for_frames
from tests.programs import attempt, find_program, run, running
from tests.server import GRIDSIGHT, wait_until
from tests.stubs import write_one_box_model
from tests.trials.board import Board, assert_delivered, pictures_in

CAUSES = {"full": "No space left on device", "read-only": "Read-only file system"}
soak = pytest.mark.soak


class Disk:
    """Commands after `prefix` see it at `path`. Others find it under `root`."""

    def __init__(self, holder, path):
        self.path, self.root = path, f"/proc/{holder.pid}/root"
        self.prefix = [
            "nsenter",
            "--target",
            holder.pid,
            "--user",
            "--mount",
            "--preserve-credentials",
            f"--wd={Path.cwd()}",
        ]
        self._filler = Path(f"{self.root}{path}/filler")

    def mount(self):
        self.path.mkdir(exist_ok=True)
        run(*self.prefix, "mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", self.path)

    def spoil(self, how):
        if how == "full":
            with self._filler.open("ab", buffering=0) as file, suppress(OSError):
                while file.write(bytes(1 << 20)):
                    pass
        else:  # Linux will not remount a disk with files open for writing, so those stay writable
            run(*self.prefix, "mount", "--bind", "-o", "ro", self.path, self.path)

    def mend(self, how):
        if how == "full":
            self._filler.unlink()
        else:
            run(*self.prefix, "umount", "--lazy", self.path)


@pytest.fixture
def disk(tmp_path):
    unshare = [find_program("unshare"), "--map-root-user", "--mount"]
    if attempt(*unshare, "true").returncode:
        pytest.skip("needs a mount namespace of its own")
    with running([*unshare, "sh", "-c", "echo inside; exec sleep 3600"], tmp_path / "holder.log") as holder:
        wait_until(lambda: "inside" in (tmp_path / "holder.log").read_text())
        yield Disk(holder, tmp_path / "disk")


@pytest.fixture
def hook():
    with webhook() as hook:
        yield hook


@pytest.fixture
def board(tmp_path, hook, disk):
    board = Board(tmp_path, hook)
    disk.mount()
    return board


def logging_to(disk):
    return [*disk.prefix, "sh", "-c", f'exec "$@" >>{disk.path}/log 2>&1', "sh"]


def add(board, id):
    return board.http.post("/v1/streams", json={"id": id, "source": board.dead_source})


def ids(board):
    return [camera["id"] for camera in board.get("/v1/streams")["streams"]]


def assert_refuses_changes_and_detects(board, how, database_fails=True):
    before = ids(board)
    replies = [add(board, "refused"), board.http.put("/v1/streams/door/regions", json={"zones": [zone("refused")]})]
    replies += [board.http.delete(f"/v1/streams/{id}") for id in before[1:]]
    for reply in replies:
        assert reply.status_code == 503 and CAUSES[how] in reply.json()["detail"]
    assert ids(board) == before and list(board.get("/v1/streams/door")["zones"]) == ["step"]
    assert wait_until(lambda: board.recording()["error"]) == CAUSES[how]
    if database_fails:
        assert CAUSES[how] in wait_until(lambda: event_status(board)["error"])
    wait_for_frames(board, "door", 3)
    picture = board.http.get("/v1/streams/door/snapshot.jpg").raise_for_status().content
    assert board.http.post("/v1/detect", files={"image": picture + bytes(2 << 20)}).json()["detections"]


def assert_recovers(board, hook, disk):
    count = (lambda now: now["stored"] + now["waiting"])(event_status(board))
    assert add(board, "after").status_code == 201
    wait_until(lambda: not event_status(board)["error"] and event_status(board)["stored"] >= count)
    wait_until(lambda: board.recording()["state"] == "live")
    assert_delivered(stored(board), hook)
    assert not event_status(board)["dropped"] and board.stop() == 0
    assert all(pictures_in(path) for path in board.segments(disk.root))
    state = Path(f"{disk.root}{disk.path}/state")
    assert "refused" not in (state / "cameras.json").read_text()
    assert not [path for path in state.iterdir() if path.suffix in (".partial", ".damaged")]


@pytest.mark.once
@pytest.mark.parametrize(
    ("how", "times"), [("full", 1), pytest.param("full", 8, marks=soak), pytest.param("read-only", 2, marks=soak)]
)
def test_the_disk_fails_while_it_runs(board, hook, disk, how, times):
    with board.started(prefix=logging_to(disk)):
        assert board.comes_up() and add(board, "before").status_code == 201
        for _ in range(times):
            wait_until(lambda: board.segments(disk.root) and board.recording()["state"] == "live")
            disk.spoil(how)
            assert_refuses_changes_and_detects(board, how, database_fails=how == "full")
            disk.mend(how)
        seen = [(event["kind"], event["track_id"]) for event in stored(board, camera="door")]
        assert_recovers(board, hook, disk)
    kinds = ("track_began", "zone_entered", "zone_left", "track_ended")
    assert seen == [(kinds[n % 4], seen[0][1] + n // 4) for n in range(len(seen))]


@pytest.mark.once
@pytest.mark.parametrize(
    ("how", "is_first"),
    [
        ("read-only", True),
        *(pytest.param(*case, marks=soak) for case in [("read-only", False), ("full", True), ("full", False)]),
    ],
)
def test_the_disk_has_failed_at_the_start(board, hook, disk, how, is_first):
    earlier = []
    if not is_first:
        with board.started(prefix=disk.prefix):
            assert board.comes_up() and add(board, "before").status_code == 201
            earlier = wait_until(lambda: stored(board))
            board.process.kill()
    disk.spoil(how)
    with board.started(prefix=disk.prefix):
        assert board.comes_up(), board.log.read_text()
        assert ids(board) == (["door"] if is_first else ["door", "before"])
        assert_refuses_changes_and_detects(board, how)
        disk.mend(how)
        wait_until(lambda: not event_status(board)["error"])
        assert stored(board)[: len(earlier)] == earlier
        assert_recovers(board, hook, disk)
    assert "Traceback" not in board.log.read_text()


@soak
def test_it_starts_and_stops_with_its_log_on_a_full_disk(board, disk):
    run(*logging_to(disk), "true")
    disk.spoil("full")
    with board.started(prefix=logging_to(disk)):
        assert board.comes_up()
        wait_for_frames(board, "door", 3)
        assert board.stop() == 0


@soak
@pytest.mark.parametrize("how", CAUSES)
def test_commands_name_the_cause(tmp_path, disk, how):
    disk.mount()
    disk.spoil(how)
    model, clip = write_one_box_model(tmp_path / "m.onnx"), write_visit(tmp_path / "visit.mp4")
    detect = [*GRIDSIGHT, "detect", clip, "--model", model, "--backend", "cpu"]
    env = {**os.environ, **dict.fromkeys(["TMPDIR", "GRIDSIGHT_CACHE_DIR", "GRIDSIGHT_STATE_DIR"], str(disk.path))}
    assert len([json.loads(line) for line in run(*disk.prefix, *detect, env=env).splitlines()]) == 10
    failing = [
        [*detect, "--output", disk.path / "out.jsonl"],
        [*detect, "--format", "kitti", "--output", disk.path / "labels"],
        [*detect, "--annotate", disk.path / "out.mp4"],
        [*detect, "--annotate", disk.path / "out.mkv"],
        ["sh", "-c", f'exec "$@" >{disk.path}/stdout', "sh", *detect],
        [*GRIDSIGHT, "serve", "--port", 0, "--auth", "key"],
    ]
    for command in failing:
        result = attempt(*disk.prefix, *command, env=env)
        assert result.returncode and CAUSES[how] in result.stderr and "Traceback" not in result.stderr, result.stderr


RECORD_UNTIL_FULL = """
import os, sys
from pathlib import Path
from gridsight.media.h264.record import Recorder, RecordSettings
from tests.outputs.test_files import Encoder, OutputSettings, noise
encoder = Encoder(OutputSettings(encoder="software", bitrate_kbps=2000))
recorder = Recorder(RecordSettings(directory=sys.argv[1]), "door")
try:
    for index in range(100):
        for packet in encoder.encode(noise(index), index / 10):
            recorder.write(packet)
except OSError:
    Path(sys.argv[1], "filler").unlink()
    recorder.interrupt()
"""


@pytest.mark.once
def test_a_segment_ends_with_its_last_whole_fragment(disk):
    disk.mount()
    disk.spoil("full")
    folder = Path(f"{disk.root}{disk.path}")
    os.truncate(folder / "filler", (16 << 20) - 400_000)
    run(*disk.prefix, sys.executable, "-c", RECORD_UNTIL_FULL, disk.path)
    (segment,) = folder.glob("door/*.mp4")
    assert pictures_in(segment) >= 10 and segment.stat().st_size < 400_000
