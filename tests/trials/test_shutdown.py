"""A signal while all that can hold up a stop is open at once, and while the process starts."""

import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import av
import psutil
import pytest

from gridsight.media.h264.mux import NETWORK_SECONDS
from gridsight.pipeline.events.journal import database_path
from gridsight.pipeline.events.store import Store
from gridsight.settings.events import EventSettings
from tests.events.parts import Broker, serve_events, webhook
from tests.outputs.scene import rtsp_server, stalled_viewer, status, write_scene
from tests.programs import running
from tests.rtsp import free_port
from tests.server import GRIDSIGHT, wait_until
from tests.service.conftest import photo, start_upload
from tests.service.test_life import is_listening
from tests.stubs import write_red_model
from tests.video.mocks import mjpeg, mock, rtsp_without_video

pytestmark = pytest.mark.once

EXIT_SECONDS = 5


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def frames_in(folder):
    count = 0
    for path in folder.glob("*.mp4"):
        with av.open(str(path)) as segment:
            count += sum(1 for _ in segment.decode(video=0))
    return count


@pytest.fixture
def crowded(tmp_path):
    """A server whose camera `door` works, and is recorded and published. Every other peer is dead or has frozen."""
    with ExitStack() as stack:
        enter = stack.enter_context
        sound, frozen = enter(rtsp_server(tmp_path)), enter(rtsp_server(tmp_path, udp=True))
        clip = write_scene(tmp_path / "scene.mp4", grain=255)
        source, silent = frozen.publish(clip).url, enter(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        record = {"directory": str(tmp_path / "video")}
        cameras = [
            {"id": "door", "track": True, "max_fps": 5, "outputs": {"publish": sound.url("door"), "record": record}},
            {"id": "grain", "source": str(clip), "max_fps": 5, "outputs": {"publish": frozen.url("grain")}},
            {"id": "unheard", "max_fps": 2, "outputs": {"publish": f"rtsp://127.0.0.1:{silent}/", "record": record}},
            {"id": "tcp", "source": source},
            {"id": "udp", "source": source, "transport": "udp"},
            {"id": "http", "source": f"http://127.0.0.1:{enter(mock(mjpeg(3))).port}/"},
            {"id": "no-video", "source": f"rtsp://127.0.0.1:{enter(mock(rtsp_without_video)).port}/"},
            {"id": "no-answer", "source": f"rtsp://127.0.0.1:{silent}/", "transport": "udp"},
        ]
        broker = enter(Broker(tmp_path))
        urls = {"frozen": broker.url, "hung": enter(webhook(None)).url, "dead": f"http://127.0.0.1:{free_port()}"}
        events = {"receivers": [{"name": name, "url": url} for name, url in urls.items()]}
        server = enter(serve_events(tmp_path, events, [{"timeout": 600, "max_fps": 1, **each} for each in cameras]))
        for id in ("door", "grain"):
            wait_until(lambda id=id: status(server, id)["outputs"]["publish"]["state"] == "live")
        wait_until(lambda: all(status(server, id)["frames"] for id in ("tcp", "udp", "http")))
        frozen.freeze()
        stack.callback(frozen.thaw)
        broker.process.send_signal(signal.SIGSTOP)
        stack.callback(broker.process.send_signal, signal.SIGCONT)
        yield server


@pytest.mark.parametrize(
    ("number", "stalled_upload"),
    [
        (signal.SIGTERM, True),
        pytest.param(signal.SIGTERM, False, marks=pytest.mark.soak),
        pytest.param(signal.SIGINT, True, marks=pytest.mark.soak),
    ],
)
def test_a_signal_with_everything_open(crowded, tmp_path, number, stalled_upload):
    server, image = crowded, photo([(1, 1, 255)])
    paths = [f"/v1/streams/{id}/{view}" for id in ("grain", "tcp") for view in ("detections", "annotated.mjpg")]
    with ThreadPoolExecutor(len(paths)) as pool, ExitStack() as stack:
        viewers = [pool.submit(server.http.get, path) for path in paths]
        stack.callback(server.process.kill)
        for path in paths:
            stack.enter_context(stalled_viewer(server, path))
        stack.enter_context(socket.create_connection(("127.0.0.1", server.port))).sendall(b"POST /v1/det")
        uploads = [stack.enter_context(start_upload(server, len(image), image[:10])) for _ in range(4)]
        stalled = uploads.pop() if stalled_upload else None
        wait_until(lambda: server.metric("gridsight_viewers") == 2 * len(paths))
        wait_until(lambda: server.metric("gridsight_queued_bytes") > 4 * 32768)
        time.sleep(1)  # for the stalled viewers' buffers to fill
        encoded = {id: status(server, id)["outputs"]["encoder"]["frames"] for id in ("door", "unheard")}
        children = psutil.Process(server.process.pid).children()

        signalled = time.monotonic()
        server.process.send_signal(number)
        wait_until(lambda: not is_listening(server.port))
        # Cameras and their outputs end meanwhile, not after the last request.
        wait_until(lambda: not all(map(is_running, children)))
        for upload in uploads:
            upload.sendall(image[10:])
        code, seconds = server.process.wait(30), time.monotonic() - signalled
        print(f"exit code {code} after {seconds:.1f} s")
        assert code == 0 and seconds < EXIT_SECONDS
        assert len(children) == 3
        wait_until(lambda: not any(map(is_running, children)), 1, lambda: [*filter(is_running, children)])
        assert all(b'"label":"red"' in upload.makefile("rb").read() for upload in uploads)
        assert not stalled or stalled.recv(4096).startswith(b"HTTP/1.1 503")
        assert [viewer.result().status_code for viewer in viewers] == [200] * len(paths)

    assert all(frames_in(tmp_path / "video" / id) >= count > 0 for id, count in encoded.items())
    kinds = [event["kind"] for event in Store(database_path(1), EventSettings()).find({}, 1000)]
    assert kinds.count("track_began") == kinds.count("track_ended") > 0
    assert "Traceback" not in server.log


def test_a_publisher_that_waits_for_its_server_does_not_outlive_a_kill(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        outputs = {"publish": f"rtsp://127.0.0.1:{silent.getsockname()[1]}/"}
        with serve_events(tmp_path, None, [{"id": "door", "outputs": outputs}]) as server, silent.accept()[0]:
            (child,) = psutil.Process(server.process.pid).children()
            server.process.kill()
            wait_until(lambda: not is_running(child), NETWORK_SECONDS / 2)


@pytest.mark.soak
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_at_any_moment_of_the_start(tmp_path, number):
    model, clip, log = write_red_model(tmp_path / "red.onnx"), write_scene(tmp_path / "scene.mp4"), tmp_path / "log"
    command = [*GRIDSIGHT, "serve", "--port", "0", "--backend", "cpu", "--model", model, "--loop", clip]
    with running(command, log) as process:
        wait_until(lambda: "is live" in log.read_text())
        start_seconds = cpu_seconds(process)
    moments = random.Random(9)
    for _ in range(25):
        moment = moments.uniform(0, start_seconds)
        with running(command, log) as process:
            wait_until(lambda moment=moment: cpu_seconds(process) >= moment or "is live" in log.read_text(), 120)
            listening = "listening on" in log.read_text()
            process.send_signal(number)
            code = process.wait(EXIT_SECONDS)
        print(f"after {moment:.2f} of {start_seconds:.2f} s of CPU: exit code {code}")
        if listening:
            assert code == 0 and "Traceback" not in log.read_text()
        else:  # nothing has been accepted yet, and it may end as any Python program does
            assert code in (0, 1, -number, 128 + number)


def cpu_seconds(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])
