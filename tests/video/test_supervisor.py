import json
import signal
import subprocess
import sys

import pytest

from gridsight.core.errors import InputError, SettingsError, TooLargeError
from gridsight.core.files import state_dir
from gridsight.pipeline import camera_supervisor
from gridsight.pipeline.camera_supervisor import CameraExistsError, Shard, Supervisor
from gridsight.settings.camera import CameraSettings
from tests.server import wait_until
from tests.video.mocks import mjpeg, mock


@pytest.fixture
def url():
    with mock(mjpeg()) as camera:
        yield f"http://admin:hunter2@127.0.0.1:{camera.port}/"


@pytest.fixture
def supervise(detector):
    def create(*arguments, models=(None, "stub")):
        def detector_for(name):
            if name not in models:
                raise InputError(f"there is no model '{name}'")
            return detector

        return Supervisor(detector_for, *arguments)

    return create


def ids(supervisor):
    return [camera.id for camera in supervisor.list()]


def test_added_cameras_return_after_a_restart_and_removed_ones_do_not(supervise, url, clip):
    configured = [CameraSettings(id="file", source=str(clip))]
    with supervise(configured) as supervisor:
        supervisor.add({"id": "tür", "source": url, "max_fps": 5})
        gone = supervisor.add({"id": "gone", "source": url})
        assert [supervisor.remove(id) for id in ("gone", "gone", "file")] == [True, False, True]
        assert (gone.state, ids(supervisor)) == ("ended", ["tür"])
    assert (state_dir() / "cameras.json").stat().st_mode & 0o777 == 0o600
    with supervise(configured) as supervisor:
        assert ids(supervisor) == ["file", "tür"]
        assert supervisor.get("tür").settings.max_fps == 5
        wait_until(lambda: all(camera.frames for camera in supervisor.list()))


def test_a_kill_loses_no_camera(supervise, model, url):
    script = f"""
from gridsight import Detector
from gridsight.pipeline.camera_supervisor import Supervisor
detector = Detector({str(model)!r}, backend="cpu")
supervisor = Supervisor(lambda name: detector)
for number in range(200):
    supervisor.add({{"id": number, "source": {url!r}}}).stop()
    print(number, flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as process:
        added = [process.stdout.readline().strip() for _ in range(5)]
        process.send_signal(signal.SIGKILL)
    with supervise() as supervisor:
        assert ids(supervisor)[:5] == added
        supervisor.add({"id": "after", "source": url})


@pytest.mark.parametrize(
    ("values", "error", "cause"),
    [
        ({"id": "file"}, CameraExistsError, "already"),
        ({"id": "added"}, CameraExistsError, "already"),
        ({"source": "clip.mp4"}, InputError, "rtsp, rtsps"),
        ({"transport": "udp"}, InputError, "TCP"),
        ({"outputs": {"record": {"directory": "out"}}}, InputError, "settings file"),
        ({"model": "other"}, InputError, "no model"),
        ({"maxfps": 1}, InputError, "max_fps"),
    ],
)
def test_refusals_change_nothing(supervise, url, clip, values, error, cause):
    with supervise([CameraSettings(id="file", source=str(clip))]) as supervisor:
        supervisor.add({"id": "added", "source": url})
        stored = (state_dir() / "cameras.json").read_bytes()
        with pytest.raises(error, match=cause):
            supervisor.add({"id": "new", "source": url, **values})
        assert (ids(supervisor), (state_dir() / "cameras.json").read_bytes()) == (["file", "added"], stored)


def test_the_number_of_cameras_is_limited(supervise, url, monkeypatch):
    monkeypatch.setattr(camera_supervisor, "MAX_CAMERAS", 1)
    with supervise() as supervisor:
        supervisor.add({"id": "a", "source": url})
        with pytest.raises(TooLargeError):
            supervisor.add({"id": "b", "source": url})


def test_a_stored_camera_outlasts_the_absence_of_its_model(supervise, url):
    with supervise() as supervisor:
        supervisor.add({"id": "a", "source": url, "model": "stub"})
    with supervise(models=[None]) as supervisor:
        supervisor.add({"id": "b", "source": url})
        assert ids(supervisor) == ["b"]
    assert ids(supervise()) == ["a", "b"]


@pytest.mark.parametrize("content", ["{", "[]", '{"version": 2}', '{"version": 1, "cameras": [3]}'])
def test_an_unreadable_store_is_named_and_left_alone(supervise, content):
    (state_dir() / "cameras.json").write_text(content)
    with pytest.raises(SettingsError, match=r"cameras\.json"):
        supervise()
    assert (state_dir() / "cameras.json").read_text() == content


def test_a_store_edited_by_hand_is_read_and_guarded(supervise, url, clip):
    cameras = [{"camera": {"id": "a", "source": url}}, {"camera": {"id": "b", "source": str(clip)}}]
    text = json.dumps({"version": 1, "cameras": cameras}, indent=1).replace("\n", "\r\n")
    (state_dir() / "cameras.json").write_bytes(text.encode("utf-8-sig"))
    assert ids(supervise()) == ["a"]


def test_shards_split_evenly_and_lose_nothing(supervise, url):
    configured = [CameraSettings(id=f"camera{number}", source=url) for number in range(8)]
    shares = [ids(supervise(configured[:: (-1) ** k], Shard.parse(f"{k}/3"))) for k in (1, 2, 3)]
    assert [len(share) for share in shares] == [3, 3, 2]
    assert sorted(id for share in shares for id in share) == [camera.id for camera in configured]
    with supervise([], Shard(1, 3)) as first, supervise([], Shard(3, 3)) as third:
        first.add({"id": "a", "source": url})
        third.add({"id": "b", "source": url})
    assert [ids(supervise([], shard)) for shard in (Shard(3, 3), Shard(2, 3), Shard())] == [["b"], [], ["a", "b"]]


@pytest.mark.parametrize("text", ["0/2", "3/2", "1", "a/b"])
def test_bad_shards(text):
    with pytest.raises(SettingsError, match="k from 1 to N"):
        Shard.parse(text)


def test_configured_ids_are_unique(supervise, url):
    with pytest.raises(SettingsError, match="2 cameras have the id 'a'"):
        supervise([CameraSettings(id="a", source=url)] * 2)
