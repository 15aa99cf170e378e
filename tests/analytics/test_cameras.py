import time
from pathlib import Path

import pytest

from gridsight import Detector
from gridsight.core.errors import InputError
from gridsight.pipeline.camera import _rate
from gridsight.pipeline.camera_supervisor import Supervisor
from gridsight.settings.camera import CameraSettings
from gridsight.settings.loader import load_settings
from tests.analytics.scenes import MIDDLE_LINE, MIDDLE_ZONE
from tests.rtsp import RtspServer, find_mediamtx
from tests.server import wait_until
from tests.stubs import write_one_box_model


def supervise(detector, source, **settings):
    return Supervisor(lambda _: detector, [CameraSettings.parse({"id": "door", "source": str(source), **settings})])


def test_a_gated_camera_counts_and_tells_in_order(red, walk):
    supervisor = supervise(red, walk, motion_gate=True, lines=[MIDDLE_LINE])
    camera, events, results = supervisor.get("door"), [], []
    supervisor.on_camera(lambda each: each.subscribe_events(events.append))
    camera.subscribe(lambda result: results.append((result.frame.index, result.detections.carried)))
    with supervisor:
        wait_until(lambda: events and events[-1].kind == "track_ended" and camera.state == "ended")
        status = camera.status()
    assert sorted(results) == results and status["frames"] + status["dropped"] == 40
    assert status["carried"] == sum(carried for _, carried in results) > 0
    assert status["lines"] == {"middle": {"in": {"red": 1}, "out": {}}} and status["tracks"] == 0
    assert events[0].kind == "track_began" and "line_crossed" in [event.kind for event in events]


def test_frames_behind_a_stalled_model_are_bounded_and_accounted_for(red, walk):
    with supervise(red, walk, motion_gate=True) as supervisor:
        camera = supervisor.get("door")
        with red.model.lane(), red.model.lane():
            wait_until(lambda: camera.status()["dropped"] + camera.frames >= 30)
        wait_until(lambda: camera.state == "ended")
        assert camera.status()["dropped"] + camera.frames == 40
        assert camera.latest.detections.boxes[:, 0].round().tolist() == [352]


def test_redrawn_regions_outlive_a_restart_until_the_file_is_edited(red, walk):
    with supervise(red, walk, loop=True) as supervisor:
        with pytest.raises(InputError, match="no class 'dog'"):
            supervisor.set_regions("door", {"zones": [{**MIDDLE_ZONE, "classes": ["dog"]}]})
        assert supervisor.set_regions("yard", {}) is None
        camera = supervisor.set_regions("door", {"lines": [MIDDLE_LINE]})
        wait_until(lambda: camera.status()["tracks"])
    assert list(supervise(red, walk).get("door").status()["lines"]) == ["middle"]
    assert not supervise(red, walk, zones=[MIDDLE_ZONE]).get("door").status()["lines"]


def test_an_added_camera_keeps_its_regions_and_its_loss_ends_its_tracks(red, walk, tmp_path):
    if not find_mediamtx():
        pytest.skip("needs mediamtx on PATH, or GRIDSIGHT_MEDIAMTX")
    kinds = []
    with RtspServer(tmp_path) as server, Supervisor(lambda _: red) as supervisor:
        supervisor.on_camera(lambda camera: camera.subscribe_events(lambda event: kinds.append(event.kind)))
        url = server.publish(walk, "walk").url
        with pytest.raises(InputError, match=r"camera door: redact: .* no class 'face'"):
            supervisor.add({"id": "door", "source": url, "redact": ["face"]})
        camera = supervisor.add({"id": "door", "source": url, "track": True})
        supervisor.set_regions("door", {"lines": [MIDDLE_LINE]})
        wait_until(lambda: "track_began" in kinds)
        del kinds[: kinds.index("track_began")]
        server.stop()
        wait_until(lambda: "camera_lost" in kinds)
        assert kinds[-2:] == ["track_ended", "camera_lost"] and camera.status()["tracks"] == 0
        server.start()
        wait_until(lambda: "camera_back" in kinds)
        assert kinds[kinds.index("camera_lost") + 1] == "camera_back"
    stored = Supervisor(lambda _: red).get("door").settings
    assert stored.track and [line.name for line in stored.lines] == ["middle"]


def test_a_slow_camera_has_a_rate_and_a_silent_one_has_none():
    now = time.monotonic()
    assert _rate([now - 46, now - 26, now - 6]) == 0.05
    assert _rate([now - 61, now - 60]) == _rate([now]) == 0


def test_the_xavier_example_sets_up_eight_cameras(tmp_path):
    settings = load_settings(Path(__file__).parents[2] / "config/xavier-nx.yaml")
    stand_in = {
        "model": str(write_one_box_model(tmp_path / "stub.onnx", classes=3)),
        "labels": ["person", "bag", "face"],
    }
    with Detector(settings.models[0].model_copy(update=stand_in), backend="cpu") as detector:
        cameras = Supervisor(lambda _: detector, settings.cameras).list()
    assert len({camera.settings.source for camera in cameras}) == 8
    assert all(camera.settings.motion_gate and camera.settings.needs_tracks for camera in cameras)
    assert sum(camera.settings.max_fps for camera in cameras) == 48
