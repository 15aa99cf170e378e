"""A camera's H.264 when its destination stalls or fails."""

import threading

from gridsight import Detector
from gridsight.media.h264.mux import Packet
from gridsight.pipeline.broadcast import Broadcast
from gridsight.pipeline.camera import Camera
from gridsight.pipeline.outlet import Outlet
from gridsight.settings.camera import CameraSettings
from tests.outputs.pictures import decoded
from tests.outputs.scene import place_of, write_scene
from tests.server import wait_until
from tests.stubs import write_red_model


class StalledDisk:
    def __init__(self):
        self.reached, self.resumed, self.written = threading.Event(), threading.Event(), []

    def write(self, packet):
        self.reached.set()
        self.resumed.wait(60)
        self.written.append(packet.ticks)

    def close(self):
        pass


def test_stalled_sink_holds_a_bounded_backlog_and_resumes_at_a_key_picture():
    disk = StalledDisk()
    outlet = Outlet("disk", disk, backlog=15)
    for ticks in range(105):
        outlet.offer(Packet(b"", ticks, key=ticks % 10 == 0))
        assert disk.reached.wait(30)
    assert outlet.status()["state"] == "stalled" and outlet.status()["dropped"] > 50
    disk.resumed.set()
    outlet.stop()
    outlet.join(30)
    assert disk.written == [0, *range(100, 105)]


def test_little_is_encoded_while_the_only_destination_is_down_and_recording_then_resumes(tmp_path):
    blocker = tmp_path / "videos"
    blocker.touch()
    clip = write_scene(tmp_path / "clip.mp4")
    settings = CameraSettings(id="door", source=str(clip), loop=True, outputs={"record": {"directory": blocker}})
    with Detector(write_red_model(tmp_path / "red.onnx"), backend="cpu", threshold=0.5, filter="nearest") as detector:
        camera = Camera(settings, detector)
        broadcast = Broadcast(camera)
        camera.start()
        try:
            assert wait_until(lambda: broadcast.status()["record"]["error"]) == "Not a directory"
            encoder = lambda: broadcast.status()["encoder"]  # noqa: E731
            wait_until(lambda: camera.frames - encoder()["frames"] - encoder()["dropped"] > 5)
            blocker.unlink()
            wait_until(lambda: list(blocker.glob("door/*.mp4")))
        finally:
            camera.close()
        wait_until(lambda: broadcast.status()["record"]["state"] == "ended")
    assert len({place_of(picture) for _, picture in decoded(next(blocker.glob("door/*.mp4")))}) > 1
