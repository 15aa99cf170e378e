import pytest

from gridsight import Detector
from gridsight.pipeline.camera import Camera
from gridsight.settings.camera import CameraSettings
from tests.rtsp import RtspServer, find_mediamtx
from tests.stubs import JETSON_ELEMENTS, write_one_box_model
from tests.video.clips import write_clip


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """Four seconds of H.264, with three keyframes a second."""
    return write_clip(tmp_path_factory.mktemp("clip") / "clip.mp4", count=120)


@pytest.fixture
def start_server(tmp_path):
    if not find_mediamtx():
        pytest.skip("needs mediamtx on PATH, or GRIDSIGHT_MEDIAMTX")
    servers = []

    def start(**settings):
        servers.append(RtspServer(tmp_path, **settings).start())
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def stand_in_elements(monkeypatch):
    """GStreamer's software elements in the place of a Jetson's."""
    pytest.importorskip("gi", reason="needs PyGObject and GStreamer")
    from gridsight.media.video import gstreamer, jetson

    if not gstreamer.gst().ElementFactory.find("avdec_h264"):
        pytest.skip("needs GStreamer's libav plugin")
    for name, elements in JETSON_ELEMENTS.items():
        monkeypatch.setattr(jetson, name, elements)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_one_box_model(tmp_path_factory.mktemp("model") / "stub.onnx")


@pytest.fixture
def detector(model):
    with Detector(model, backend="cpu", filter="nearest") as detector:
        yield detector


@pytest.fixture
def watch(detector):
    """Starts a camera."""
    cameras = []

    def start(source, guarded=False, **settings):
        cameras.append(Camera(CameraSettings(id=len(cameras), source=str(source), **settings), detector, guarded))
        cameras[-1].start()
        return cameras[-1]

    yield start
    for camera in cameras:
        camera.close()
