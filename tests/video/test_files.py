from fractions import Fraction
from itertools import islice

import numpy as np
import pytest

from gridsight import Detector, open_video
from gridsight.core.errors import DeviceError, InputError
from gridsight.gpu.device import gpu_present
from gridsight.media.video import decoder, software
from tests.stubs import write_red_model
from tests.video.clips import COLOR, color_of, join_clips, number_of, write_clip


def read(path):
    return list(open_video(path, decoder="software"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"b_frames": 3, "audio": True}),
        ("a.mp4", {"size": (1280, 720)}),
        ("a.mp4", {"matrix": "bt709"}),
        ("a.mp4", {"matrix": "bt601", "size": (1280, 720), "full_range": True}),
        ("a.mkv", {"format": "yuv422p", "matrix": "bt709", "full_range": True}),
        ("a.mkv", {"format": "yuv444p", "size": (321, 241)}),
        ("a.mkv", {"codec": "ffv1", "format": "yuv420p10le", "matrix": "bt709"}),
        ("a.mkv", {"codec": "ffv1", "format": "yuv422p10le", "matrix": "bt709", "full_range": True}),
        ("a.mkv", {"codec": "ffv1", "size": (321, 241)}),
        ("a.avi", {"codec": "mjpeg", "format": "yuvj422p", "matrix": "bt601", "full_range": True}),
        ("a.avi", {"codec": "rawvideo", "format": "yuyv422"}),
        ("a.mov", {"codec": "png", "format": "rgb24"}),
        ("a.h264", {"b_frames": 2}),
        ("rtsp: 100% ü.MP4", {"codec": "libx265"}),
    ],
    ids=str,
)
def test_every_frame_arrives_in_its_true_colours(tmp_path, monkeypatch, name, options):
    write_clip(tmp_path / name, count=4, **options)
    monkeypatch.chdir(tmp_path)
    frames = read(name)
    assert [number_of(frame) for frame in frames] == [frame.index for frame in frames] == [0, 1, 2, 3]
    assert (np.diff([frame.time for frame in frames]) > 0.03).all()
    assert (frames[0].width, frames[0].height) == options.get("size", (320, 240))
    assert np.abs(color_of(frames[0]) - COLOR).max() <= 3


@pytest.mark.parametrize(("rotation", "corner"), [(0, (0, 0)), (90, (1, 0)), (180, (1, 1)), (270, (0, 1))])
def test_boxes_refer_to_the_upright_picture(tmp_path, rotation, corner):
    (frame,) = read(write_clip(tmp_path / "a.mp4", count=1, rotation=rotation))
    assert (frame.width, frame.height) == ((240, 320) if rotation % 180 else (320, 240))
    with Detector(write_red_model(tmp_path / "red.onnx"), backend="cpu") as detector:
        found = detector(frame)
    red = found.boxes[np.abs(found.confidence - COLOR[0] / 255) < 0.02]
    centre = (red[:, :2] + red[:, 2:]).mean(axis=0) / 2 / (frame.width, frame.height)
    assert centre == pytest.approx(np.array(corner) / 2 + 0.25, abs=0.1)


def test_uneven_timing_is_kept(tmp_path):
    times = [0, 33, 100, 101, 500, 2000]
    with open_video(write_clip(tmp_path / "a.mp4", count=6, times=times, b_frames=2), decoder="software") as video:
        assert (video.live, video.frame_count) == (False, 6)
        assert [round(frame.time / video.time_base) * video.time_base for frame in video] == [
            Fraction(time, 1000) for time in times
        ]


def test_size_and_clock_may_change_in_mid_stream(tmp_path):
    parts = [write_clip(tmp_path / f"{n}.ts", size=size, count=5) for n, size in enumerate([(320, 240), (640, 360)])]
    frames = read(join_clips(tmp_path / "all.ts", *parts))
    assert [frame.width for frame in frames] == [320] * 5 + [640] * 5
    assert [frame.time for frame in frames] == pytest.approx(np.arange(10) / 30)


def test_real_clips_are_read_whole(data):
    with open_video(data / "clips/car-detection.mp4") as video:
        assert sum(1 for _ in video) == video.frame_count == 377
        assert video.rate == 12.5


def test_a_file_that_breaks_off_gives_its_frames_and_then_an_error(tmp_path):
    path = write_clip(tmp_path / "a.mkv", count=120)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames = []
    with pytest.raises(InputError, match=r"a\.mkv: the video breaks off after"):
        frames.extend(open_video(path))
    assert 20 < len(frames) < 100


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), (b"", "not a video"), (b"text", "not a video")])
def test_bad_files_are_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.mp4: .*{cause}"):
        open_video(tmp_path / "a.mp4")


def test_a_missing_usb_camera_is_named():
    with pytest.raises(InputError, match="/dev/video987: No such file"):
        open_video("/dev/video987?size=640x480")


def test_a_frame_that_nobody_looks_at_is_not_converted(tmp_path, monkeypatch):
    converted, convert = [], software._convert
    monkeypatch.setattr(software, "_convert", lambda frame: converted.append(frame) or convert(frame))
    frames = read(write_clip(tmp_path / "a.mkv", "ffv1", count=3, format="yuv420p10le"))
    assert number_of(frames[2]) == number_of(frames[2]) == 2
    assert len(converted) == 1


@pytest.mark.skipif(gpu_present(), reason="needs a machine where NVDEC cannot start")
def test_broken_hardware_falls_back_unless_it_was_asked_for(clip, monkeypatch):
    with pytest.raises(DeviceError):
        next(open_video(clip, decoder="nvdec"))
    monkeypatch.setattr(decoder, "gpu_present", lambda: True)
    with open_video(clip) as video:
        assert [number_of(frame) for frame in islice(video, 25)] == list(range(25))
        assert video.decoder == "software"
