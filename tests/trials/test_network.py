"""Cameras behind a bad cable, watched by the real process. Each must give results within 10 s of its return."""

import itertools
import time
from contextlib import ExitStack, contextmanager

import pytest

from tests.outputs.scene import rtsp_server, serve_cameras
from tests.programs import find_program, run
from tests.server import wait_until
from tests.trials.cable import CAMERA_ADDRESS, laid_cable
from tests.video.mocks import SwitchingCamera, mjpeg, mock

pytestmark = pytest.mark.once

RETURN_SECONDS = 10
CODECS = {
    "h264": "-c:v libx264 -preset ultrafast -bf 0",
    "hevc": "-c:v libx265 -preset ultrafast -x265-params bframes=0:open-gop=0:repeat-headers=1:log-level=none",
    "mjpeg": "-c:v mjpeg -pix_fmt yuvj420p -huffman default -force_duplicated_matrix 1 -q:v 12",
}


def write_pattern(path, codec, width=320):
    """Ten pictures a second, busy enough to fill several packets, and a keyframe each second."""
    source = f"testsrc2=size={width}x240:rate=10:duration=2"
    run(find_program("ffmpeg"), "-y", "-f", "lavfi", "-i", source, "-g", 10, *CODECS[codec].split(), path)
    return path


def statuses(server):
    return {each["id"]: each for each in server.http.get("/v1/streams").raise_for_status().json()["streams"]}


def seconds_to_results(server, width=None):
    """For each camera, until it gives a result and, to show that this was no leftover, two more."""
    started, before, first, done = time.monotonic(), statuses(server), {}, set()

    def all_back():
        for id, now in statuses(server).items():
            if now["state"] != "live" or now["frames"] == before[id]["frames"] or width not in (None, now["width"]):
                first.pop(id, None)
            elif now["frames"] >= first.setdefault(id, (time.monotonic() - started, now["frames"]))[1] + 2:
                done.add(id)
        time.sleep(0.1)
        return done == set(first) == set(before)

    wait_until(all_back, 90, lambda: [each for id, each in statuses(server).items() if id not in done])
    return {id: round(seconds, 1) for id, (seconds, _) in first.items()}


def assert_back(server, after, width=None):
    seconds = seconds_to_results(server, width)
    print(f"after {after}: {seconds}", flush=True)
    assert max(seconds.values()) < RETURN_SECONDS, (after, seconds)


@contextmanager
def watching(folder, cameras):
    with serve_cameras(folder, [{"max_fps": 4, **camera} for camera in cameras]) as server:
        seconds_to_results(server)
        yield server
        assert server.stop() == 0 and "Traceback" not in server.log


@pytest.fixture
def cable():
    with laid_cable() as cable:
        yield cable


@pytest.fixture
def recorder(tmp_path, cable):
    with cable.camera_side():
        recorder = rtsp_server(tmp_path, host=CAMERA_ADDRESS, udp=True).start()
    yield recorder
    recorder.close()


@pytest.fixture
def cameras(tmp_path, cable, recorder):
    """One of each kind."""
    with ExitStack() as stack:
        with cable.camera_side():
            urls = {name: recorder.publish(write_pattern(tmp_path / f"{name}.mov", name), name).url for name in CODECS}
            http = f"http://{CAMERA_ADDRESS}:{stack.enter_context(mock(mjpeg(), CAMERA_ADDRESS)).port}/"
        yield [
            *(
                {"id": f"{name}-{way}", "source": urls[name], "transport": way}
                for name in urls
                for way in ("tcp", "udp")
            ),
            {"id": "http", "source": http},
        ]


@pytest.fixture
def server(tmp_path, cameras):
    """Also with the long `timeout` of a camera that sends seldom, which must not prolong a partition."""
    patient = [
        {**each, "id": f"patient-{each['id']}", "timeout": 120}
        for each in cameras
        if each["id"] in ("h264-tcp", "http")
    ]
    with watching(tmp_path, cameras + patient) as server:
        yield server


def suffer(server, cable, seconds, **faults):
    vars(cable).update(faults, lost=0, damaged=0)
    time.sleep(seconds)
    cable.loss = cable.damage = 0
    assert cable.lost + cable.damaged
    assert_back(server, f"{seconds} s of {faults}, {cable.lost} packets lost and {cable.damaged} damaged")


def test_damage_and_then_a_partition(server, cable):
    cable.loss, cable.damage = 0.05, 0.2
    wait_until(lambda: cable.damaged > 50)
    cable.loss, cable.damage = 1, 0
    wait_until(
        lambda: {each["state"] for each in statuses(server).values()} == {"retrying"}, 60, lambda: statuses(server)
    )
    cable.loss = 0
    seconds_to_results(server)


@pytest.mark.soak
@pytest.mark.parametrize("seconds", [[3, 6.5, 14, 27], [33, 35.5, 38, 40.5], [260]], ids=["short", "phases", "long"])
def test_partitions(server, cable, seconds):
    for each in seconds:
        suffer(server, cable, each, loss=1)


@pytest.mark.soak
@pytest.mark.parametrize("fault", ["loss", "damage"])
def test_bad_cable(tmp_path, cameras, cable, fault):
    with watching(tmp_path, cameras) as server:
        for share in (0.01, 0.05, 0.2, 0.5, 0.05, 0.2):
            suffer(server, cable, 20, **{fault: share})


@pytest.mark.soak
def test_a_change_of_codec_that_ends_the_session(tmp_path, cable, recorder):
    def publish(codec, width):
        with cable.camera_side():
            return recorder.publish(write_pattern(tmp_path / f"{codec}.mov", codec, width))

    publisher = publish("h264", 320)
    with watching(
        tmp_path, [{"id": way, "source": publisher.url, "transport": way} for way in ("tcp", "udp")]
    ) as server:
        for codec, width in zip(["hevc", "mjpeg", "h264", "h264", "mjpeg", "hevc"], itertools.cycle([480, 320])):
            publisher.close()
            publisher = publish(codec, width)
            assert_back(server, f"a change to {codec}", width)


@pytest.mark.soak
def test_a_change_of_codec_within_the_session(tmp_path):
    camera = SwitchingCamera(write_pattern(tmp_path / "first.h264", "h264"))
    with mock(camera) as mocked, watching(
        tmp_path, [{"id": "a", "source": f"rtsp://127.0.0.1:{mocked.port}/"}]
    ) as server:
        for codec, width in zip(["h264", "hevc", "hevc", "h264"], itertools.cycle([480, 320])):
            camera.clip = write_pattern(tmp_path / f"{width}.{codec}", codec, width)
            assert_back(server, f"a change to {codec}", width)
