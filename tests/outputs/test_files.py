"""Encoders, the video file and recorded segments."""

import errno
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest

from gridsight.core.errors import DeviceError, InputError, SettingsError
from gridsight.media.draw import draw
from gridsight.media.h264.encoders import Encoder
from gridsight.media.h264.jetson import JetsonEncoder
from gridsight.media.h264.record import Recorder
from gridsight.media.h264.writer import VideoWriter
from gridsight.settings.outputs import OutputSettings, RecordSettings
from tests.outputs.pictures import box_colored, decoded, found, noise, plain, play
from tests.stubs import JETSON_ENCODER

SIZE = (320, 240)
SOFTWARE = OutputSettings(encoder="software")


@pytest.fixture(params=["this machine's", "gstreamer"])
def encoder(request):
    if request.param != "gstreamer":
        return Encoder(OutputSettings())
    try:
        JetsonEncoder(*SIZE, 500_000, JETSON_ENCODER).close()
    except DeviceError as error:
        pytest.skip(f"needs GStreamer with x264enc: {error}")
    return Encoder(OutputSettings(), partial(JetsonEncoder, elements=JETSON_ENCODER))


# A width of 322 makes GStreamer pad its rows.
@pytest.mark.parametrize("size", [SIZE, (321, 241)])
def test_file_keeps_every_frame_at_its_time_with_its_own_box(tmp_path, encoder, size):
    times = np.cumsum(np.random.default_rng(1).choice([0.01, 1 / 30, 0.1, 1.5], 30))
    path = tmp_path / "new" / "rtsp:a b.mp4"
    with VideoWriter(path, encoder) as writer:
        for index, time in enumerate(times):
            writer.write(time, draw(plain(size, 4 * index), found([(6 * index, 50, 300, 200)], size)))
    frames = decoded(path)
    assert [time for time, _ in frames] == pytest.approx(times - times[0], abs=1e-4)
    for index, (_, picture) in enumerate(frames):
        assert picture[220:].mean() == pytest.approx(4 * index, abs=3.5)
        assert box_colored(picture)[100].argmax() == pytest.approx(6 * index, abs=2)
    assert len(play(path, (size[0] + size[0] % 2, size[1] + size[1] % 2))) == len(times)


def test_key_pictures_come_every_two_seconds_and_on_request(encoder, request):
    packets = [packet for n in range(12) for packet in encoder.encode(noise(0), n / 2, key=n == 5)] + encoder.close()
    assert [index for index, packet in enumerate(packets) if packet.key] == [0, 4, 5, 9]
    assert request.node.callspec.id != "gstreamer" or "hardware" in encoder.description


@pytest.mark.parametrize("elements", ["no-such-encoder", "identity error-after=1 ! " + JETSON_ENCODER])
def test_software_takes_over_from_missing_or_failing_hardware_and_says_why(elements):
    encoder = Encoder(OutputSettings(), partial(JetsonEncoder, elements=elements))
    assert encoder.encode(noise(0), 0)[0].key
    assert encoder.description.startswith("x264 (software: GStreamer")


@pytest.mark.gpu
def test_gpu_without_nvenc_or_with_it_gives_a_video(tmp_path):
    encoder = Encoder(OutputSettings())
    with VideoWriter(tmp_path / "out.mp4", encoder) as writer:
        for index in range(10):
            writer.write(index / 10, noise(index))
    print(encoder.description)
    assert "h264_nvenc" in encoder.description or "nvv4l2h264enc" in encoder.description
    assert len(decoded(tmp_path / "out.mp4")) == 10


@pytest.mark.parametrize("suffix", [".MP4", ".mkv"])
def test_change_of_size_and_repeated_times_lose_no_frame(tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    with VideoWriter(path) as writer:
        for size, time in [(SIZE, 0), (SIZE, 0), ((100, 200), 0.1), (SIZE, 0.05)]:
            writer.write(time, plain(size, 200).to_bgr())
    pictures = [picture for _, picture in decoded(path)]
    assert [picture.shape for picture in pictures] == [(240, 320, 3)] * 4
    assert (pictures[2][120, :, 0] > 100).sum() == pytest.approx(120, abs=2)


def test_file_has_the_length_of_its_source(tmp_path):
    with VideoWriter(tmp_path / "out.mp4") as writer:
        for index in range(10):
            writer.write(index / 5, noise(index))
    with av.open(str(tmp_path / "out.mp4")) as container:
        assert container.duration == 2_000_000


def test_bad_destinations_are_named(tmp_path):
    with pytest.raises(SettingsError, match=r"must end in \.mp4"):
        VideoWriter(tmp_path / "out.gif")
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write"), VideoWriter(tmp_path / "file" / "out.mp4") as writer:
        writer.write(0, noise(0))


def record(folder, frames, after_each=lambda: None, **settings):
    encoder = Encoder(OutputSettings(encoder="software", bitrate_kbps=4000))
    recorder = Recorder(RecordSettings(directory=folder, **settings), "door")
    for index in range(frames):
        for packet in encoder.encode(noise(index), index / 10):
            recorder.write(packet)
        after_each()
    return recorder


def segments(folder):
    return sorted(folder.glob("door/*.gridsight.mp4"))


def test_segments_hold_every_frame(tmp_path):
    record(tmp_path, 50, segment_seconds=2).close()
    assert [len(decoded(path)) for path in segments(tmp_path)] == [20, 20, 10]


def test_recordings_stay_under_their_bound_and_only_own_oldest_files_go(tmp_path):
    others = [tmp_path / name for name in ("door/wedding.mp4", "yard/00000001_20200101T000000Z.gridsight.mp4")]
    for path in others:
        path.parent.mkdir()
        path.write_bytes(bytes(2_000_000))
    # From an earlier run, whose clock was ahead.
    earlier = tmp_path / "door/00000007_20990101T000000Z.gridsight.mp4"
    earlier.write_bytes(bytes(400_000))
    sizes = []

    def measure():
        sizes.append(sum(path.stat().st_size for path in segments(tmp_path)))

    record(tmp_path, 140, measure, max_mb=2).close()
    measure()
    assert sizes[-1] > 1_000_000 and max(sizes) <= 2_000_000
    assert all(path.exists() for path in others) and not earlier.exists()
    kept = [int(path.name[:8]) for path in segments(tmp_path)]
    assert kept[0] > 8 and kept == list(range(kept[0], kept[-1] + 1))


def test_segment_plays_after_a_kill(tmp_path):
    script = (
        "import os, sys, pathlib; from tests.outputs.test_files import record;"
        "kept = record(pathlib.Path(sys.argv[1]), 36); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    (segment,) = segments(tmp_path)
    assert 26 <= len(play(segment, SIZE)) <= 36


def test_recording_goes_on_after_a_disk_error(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    recorder = record(tmp_path, 15)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        recorder.interrupt()
    recorder.write(Encoder(SOFTWARE).encode(noise(0), 0)[0])
    recorder.close()
    assert [len(decoded(path)) for path in segments(tmp_path)] == [15, 1]


def test_a_segment_whose_start_is_lost_leaves_no_file(tmp_path, monkeypatch):
    def exhausted(*arguments, **options):
        raise OSError(errno.EMFILE, "Too many open files")

    recorder, encoder = Recorder(RecordSettings(directory=tmp_path), "door"), Encoder(SOFTWARE)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Too many"):
        patch.setattr(Path, "open", exhausted)
        for index in range(30):
            for packet in encoder.encode(noise(index), index / 10):
                recorder.write(packet)
    recorder.interrupt()
    assert segments(tmp_path) == []
