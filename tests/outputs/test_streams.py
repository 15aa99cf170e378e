"""Cameras through the real service."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from urllib.parse import quote

import cv2
import httpx
import numpy as np
import pytest

from tests.outputs.pictures import decoded, play
from tests.outputs.scene import (
    SIZE,
    place_of,
    rtsp_server,
    scene,
    serve_cameras,
    stalled_viewer,
    status,
    wait_for_frames,
    write_scene,
)
from tests.rtsp import free_port
from tests.server import wait_until

JPEGS = "gridsight_camera_jpegs_total"
AT_ONCE = ["-analyzeduration", "1", "-fpsprobesize", "0", "-threads", "1"]
PASSWORD = "hunter2!@#$"


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("clip") / "scene.mp4", grain=200)


@pytest.fixture(scope="module")
def server(tmp_path_factory, clip):
    cameras = [{"id": id, "source": str(clip), "loop": True} for id in ("door", "doomed")]
    with serve_cameras(tmp_path_factory.mktemp("service"), [*cameras, {"id": "once", "source": str(clip)}]) as server:
        wait_for_frames(server, "door")
        yield server


def decode(jpeg):
    return cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)


@contextmanager
def events(server, id):
    with server.http.stream("GET", f"/v1/streams/{id}/detections") as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        yield (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: "))


@contextmanager
def pictures(server, id):
    def parts(chunks):
        buffer = b""
        for chunk in chunks:
            *whole, buffer = (buffer + chunk).split(b"--frame\r\n")
            yield from (part.partition(b"\r\n\r\n")[2][:-2] for part in whole if part)

    with server.http.stream("GET", f"/v1/streams/{id}/annotated.mjpg") as reply:
        yield parts(reply.iter_bytes())


def test_results_come_as_events_in_order(server):
    with events(server, "door") as results:
        results = list(islice(results, 5))
    assert [result["frame"] for result in results] == sorted({result["frame"] for result in results})
    for result in results:
        (found,) = result["detections"]
        assert (result["width"], result["height"], found["label"]) == (*SIZE, "red")
        assert found["box"][0] == pytest.approx(64 * round(10 * result["time"]), abs=1)


def test_snapshots(server):
    assert 0 <= place_of(decode(server.http.get("/v1/streams/door/snapshot.jpg").content)) < 10
    assert decode(server.http.get("/v1/streams/door/snapshot.jpg?size=320").content).shape == (240, 320, 3)
    assert "one of 320" in server.http.get("/v1/streams/door/snapshot.jpg?size=7").json()["detail"]


def test_ended_file_keeps_its_last_picture_and_streams_nothing(server):
    wait_until(lambda: status(server, "once")["state"] == "ended")
    last = server.http.get("/v1/streams/once/snapshot.jpg")
    assert place_of(decode(last.content)) == 9
    assert server.http.get(last.url, headers={"If-None-Match": last.headers["ETag"]}).status_code == 304
    assert server.http.get("/v1/streams/once/detections").status_code == 204


def test_ffmpeg_plays_mjpeg_with_boxes_on_their_own_frames(server):
    played = play(f"{server.url}/v1/streams/door/annotated.mjpg", SIZE, *AT_ONCE, frames=6)
    assert len({place_of(picture) for picture in played}) > 2


def test_a_frame_is_drawn_once_for_all_viewers_and_never_for_none_or_a_stalled_one(server):
    def nothing_is_drawn():
        before = server.metric(JPEGS)
        wait_for_frames(server, "door", 4)
        return server.metric(JPEGS) == before

    def watch(_):
        with pictures(server, "door") as parts:
            return [place_of(decode(part)) for part in islice(parts, 10)]

    wait_until(lambda: server.metric("gridsight_viewers") == 0)
    assert nothing_is_drawn()
    with stalled_viewer(server, "/v1/streams/door/annotated.mjpg"), ThreadPoolExecutor(3) as viewers:
        wait_until(lambda: server.metric("gridsight_viewers") == 1)
        wait_until(nothing_is_drawn)
        frames, drawn = status(server, "door")["frames"], server.metric(JPEGS)
        assert all(len(set(places)) > 2 for places in viewers.map(watch, range(3)))
        assert server.metric(JPEGS) - drawn <= status(server, "door")["frames"] - frames + 1
    wait_until(lambda: server.metric("gridsight_viewers") == 0)


def test_removal_ends_every_viewer_and_series(server):
    assert server.metric('gridsight_camera_up{camera="doomed"}') == 1
    stalled = stalled_viewer(server, "/v1/streams/doomed/annotated.mjpg")
    with stalled, events(server, "doomed") as results, pictures(server, "doomed") as parts:
        wait_for_frames(server, "doomed", 5)
        assert server.http.delete("/v1/streams/doomed").status_code == 204
        assert list(results) and list(parts)
        wait_until(lambda: server.metric("gridsight_viewers") == 0)
    assert "doomed" not in server.http.get("/metrics").text
    for route in ("", "/detections", "/annotated.mjpg", "/snapshot.jpg"):
        assert server.http.get(f"/v1/streams/doomed{route}").status_code == 404
    assert server.http.delete("/v1/streams/doomed").status_code == 404


def test_bad_cameras_are_refused_with_the_cause(server, clip):
    url = f"rtsp://127.0.0.1:{free_port()}/a"
    for body, code, cause in [
        ({"id": "door", "source": url}, 409, "already"),
        ({"id": "a", "source": str(clip)}, 400, "must have an rtsp"),
        ({"id": "../a", "source": url}, 400, "id: must be"),
        ({"id": "a", "source": url, "model": "b"}, 400, "there is only: red"),
        ({"id": "a", "source": url, "outputs": {"record": {"directory": str(clip.parent)}}}, 400, "settings file"),
        ({"id": "a" * 20_000}, 413, "16 KiB"),
        (["a"], 400, "dictionary"),
    ]:
        reply = server.http.post("/v1/streams", json=body)
        assert (reply.status_code, cause in reply.json()["detail"]) == (code, True), reply.text
    assert "must be JSON" in server.http.post("/v1/streams", content=b"\xff").json()["detail"]
    assert server.http.get("/v1/streams/a").status_code == 404


def test_api_cameras_survive_a_kill_and_no_password_shows(tmp_path, clip):
    login = f"admin:{quote(PASSWORD, safe='')}"
    with rtsp_server(tmp_path, login=("admin", PASSWORD)) as rtsp:
        rtsp.publish(clip)
        sources = {"good": rtsp.url(login=login), "wrong": rtsp.url(login=f"{login}x"), "gone": rtsp.url(login=login)}
        with serve_cameras(tmp_path, []) as first:
            replies = [first.http.post("/v1/streams", json={"id": id, "source": url}) for id, url in sources.items()]
            assert [reply.status_code for reply in replies] == [201] * 3
            first.http.delete("/v1/streams/gone").raise_for_status()
            first.process.kill()
            first.process.wait()
            shown = [first.log, *(reply.text for reply in replies)]
        outputs = {"publish": f"rtsp://{login}@127.0.0.1:{free_port()}/out"}
        camera = {"id": "relay", "source": str(clip), "loop": True, "outputs": outputs}
        with serve_cameras(tmp_path, [camera]) as server:
            assert {stream["id"] for stream in server.http.get("/v1/streams").json()["streams"]} == {
                "relay", "good", "wrong",
            }  # fmt: skip
            wait_for_frames(server, "good")
            wait_until(lambda: status(server, "wrong")["error"])
            assert "refused" in wait_until(lambda: status(server, "relay")["outputs"]["publish"]["error"])
            assert server.http.get("/v1/streams/wrong/snapshot.jpg").status_code == 503
            paths = ["/", "/metrics", "/v1/models", "/v1/streams", "/v1/streams/wrong/snapshot.jpg"]
            shown += [server.log, *(server.http.get(path).text for path in paths)]
    assert "hunter2" not in "".join(shown)


def test_published_and_recorded_video_play_and_outlast_their_faults(tmp_path, clip):
    def published():
        wait_until(lambda: status(server, "door")["outputs"]["publish"]["state"] == "live")
        played = play(rtsp.url("out"), SIZE, "-rtsp_transport", "tcp", *AT_ONCE, frames=5)
        return {place_of(picture) for picture in played}

    users = [
        {"user": "any", "permissions": [{"action": "read"}, {"action": "publish", "path": "camera"}]},
        {"user": "admin", "pass": PASSWORD, "permissions": [{"action": "publish"}]},
    ]
    with rtsp_server(tmp_path, authInternalUsers=users) as rtsp, socket.create_server(("127.0.0.1", 0)) as mute:
        outputs = {
            "publish": rtsp.url("out", f"admin:{PASSWORD}"),
            "record": {"directory": "videos", "segment_seconds": 2},
        }
        stalled = {"publish": f"rtsp://127.0.0.1:{mute.getsockname()[1]}/out", "max_side": 64}
        cameras = [
            {"id": "door", "source": rtsp.publish(clip).url, "outputs": {**outputs, "encoder": "software"}},
            {"id": "stalled", "source": str(clip), "loop": True, "outputs": stalled},
        ]
        with serve_cameras(tmp_path, cameras) as server:
            # While a receiver says nothing, its own camera and the service carry on.
            with mute.accept()[0] as receiver:
                assert receiver.recv(7) == b"OPTIONS"
                wait_for_frames(server, "stalled", 3)
                assert status(server, "stalled")["outputs"]["publish"]["error"] is None
            assert len(published()) > 2
            assert "camera door: encoding with x264 (software" in server.log
            rtsp.stop()
            rtsp.start()
            server.wait_for_log("camera door: publishing to .* fails")
            assert len(published()) > 2
            server.process.kill()
            server.process.wait()
    segments = sorted(tmp_path.glob("videos/door/*.mp4"))
    assert len(segments) > 1
    for segment in segments:
        assert [place_of(picture) for picture in play(segment, SIZE)]


def test_sources_on_the_command_line_are_shared_by_shards(tmp_path, clip):
    named = [{"id": "camera1", "source": "missing.mp4"}]
    with serve_cameras(tmp_path, named, clip, clip, "--loop", env={"GRIDSIGHT_SHARD": "1/2"}) as server:
        assert [stream["id"] for stream in server.http.get("/v1/streams").json()["streams"]] == ["camera1", "camera3"]
        assert str(tmp_path / "missing.mp4") == status(server, "camera1")["source"]
        wait_for_frames(server, "camera3", 11)


def test_sixteen_clients_post_while_a_stream_runs_then_sigterm(tmp_path, clip, backend):
    images = []
    for number in range(16):
        picture = np.roll(scene(number % 8), 64 * (number // 8), axis=0)
        images.append(cv2.imencode(".jpg", picture)[1].tobytes())
    rounds = 50 if backend == "tensorrt" else 3
    camera = {"id": "door", "source": str(clip), "loop": True, "outputs": {"record": {"directory": "videos"}}}
    with serve_cameras(tmp_path, [camera], backend=backend) as server:
        alone = [server.http.post("/v1/detect", content=image).json()["detections"] for image in images]
        assert len({tuple(found[0]["box"]) for found in alone}) == 16
        start = threading.Barrier(16)

        def post(number):
            start.wait()
            for _ in range(rounds):
                (found,) = server.http.post("/v1/detect", content=images[number]).json()["detections"]
                assert found["box"] == pytest.approx(alone[number][0]["box"], abs=0.5)

        stalled = stalled_viewer(server, "/v1/streams/door/annotated.mjpg")
        with stalled, events(server, "door") as results, pictures(server, "door") as parts:
            with ThreadPoolExecutor(16) as clients:
                list(clients.map(post, range(16)))
            wait_for_frames(server, "door", 5)
            place_of(decode(next(parts)))
            server.process.send_signal(signal.SIGTERM)
            assert all(len(result["detections"]) == 1 for result in results)
            with suppress(httpx.TransportError):  # it had stalled too
                list(parts)
            assert server.process.wait(30) == 0
        assert "gridsight: stopped\n" in server.log
        assert not any(word in server.log for word in ("Traceback", "CUDA failed", "context stack", "graceful"))
    assert decoded(next(tmp_path.glob("videos/door/*.mp4")))
