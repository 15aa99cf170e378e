import queue
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from gridsight import Detector, Frame
from gridsight.core.errors import BusyError, InputError
from gridsight.core.job import Job
from gridsight.engines import cpu
from gridsight.engines.model_file import open_model
from gridsight.engines.trt import backend as trt
from gridsight.settings.model import ModelSettings
from tests.stubs import write_one_box_model

JOB = Job(Frame.from_array(np.zeros((48, 64, 3), np.uint8)))


@pytest.fixture
def detector(tmp_path):
    with Detector(write_one_box_model(tmp_path / "m.onnx", batch=4), backend="cpu") as detector:
        yield detector


@pytest.fixture
def large(tmp_path, monkeypatch):
    """With a large GPU's four lanes."""
    monkeypatch.setattr(cpu, "LANES_OF_A_DEVICE", 4)
    with Detector(write_one_box_model(tmp_path / "m.onnx", batch=4), backend="cpu") as detector:
        yield detector


def test_waiting_jobs_are_batched_and_a_lone_one_is_not_held(detector):
    sizes = []
    detector.batcher.on_batch = lambda size, seconds: sizes.append(size)
    detector.batcher.submit(JOB).result(30)
    with detector.model.lane(), detector.model.lane():
        futures = [detector.batcher.submit(JOB) for _ in range(8)]
    assert [len(future.result(30)) for future in futures] == [1] * 8
    assert sizes == [1, 4, 4]


def test_a_slots_newest_job_wins_and_a_flood_of_uploads_does_not_starve_it(detector):
    finished = []
    with detector.model.lane():
        with detector.model.lane():
            uploads = [detector.batcher.submit(JOB) for _ in range(20)]
            old, new = (detector.batcher.submit(JOB, slot="door") for _ in range(2))
            for future in [*uploads, new]:
                future.add_done_callback(finished.append)
        uploads[-1].result(30)
    assert old.cancelled()
    assert finished.index(new) == 1


@pytest.mark.parametrize(
    ("arrivals_ms", "kept"),
    [([0, 0], [0, 1]), ([0, 33, 33, 35], [1, 2, 3]), ([0, 0, 33], [2]), ([0, 10, 20, 30, 40], [4])],
)
def test_frames_that_arrive_together_do_not_replace_each_other(detector, arrivals_ms, kept):
    with detector.model.lane(), detector.model.lane():
        futures = [detector.batcher.submit(Job(replace(JOB.frame, arrival=ms / 1000)), "door") for ms in arrivals_ms]
    assert [place for place, future in enumerate(futures) if not future.cancelled() and future.result(30)] == kept


def test_no_job_is_left_waiting_when_many_threads_submit(large):
    def client(number):
        return [len(large.batcher.submit(JOB, number if number % 2 else None).result(30)) for _ in range(6)]

    with ThreadPoolExecutor(24) as clients:
        assert list(clients.map(client, range(24))) == [[1] * 6] * 24


def test_a_burst_reaches_every_lane(large):
    all_ran_a_batch = threading.Barrier(4)
    large.batcher.on_batch = lambda size, seconds: all_ran_a_batch.wait(30)
    for future in large.batcher.submit_all([JOB] * large.batcher.depth):
        future.result(60)
    assert not all_ran_a_batch.broken


def test_a_spare_lane_waits_for_a_full_batch(large):
    sizes, release = queue.Queue(), threading.Event()
    large.batcher.on_batch = lambda size, seconds: sizes.put(size) or release.wait(30)
    for _ in range(2):
        large.batcher.submit(JOB)
        assert sizes.get(timeout=30) == 1
    for _ in range(4):
        time.sleep(0.05)
        large.batcher.submit(JOB)
    size, last = sizes.get(timeout=30), large.batcher.submit(JOB)
    release.set()
    assert (size, len(last.result(30))) == (4, 1)


def test_a_frame_that_breaks_its_batch_fails_alone(detector):
    class LostPixels:
        gpu = -1

        def download(self):
            raise InputError("lost")

    with detector.model.lane(), detector.model.lane():
        good, bad = detector.batcher.submit(JOB), detector.batcher.submit(Job(Frame(LostPixels(), "bgr", 8, 8)))
    assert len(good.result(30)) == 1
    assert str(bad.exception(30)) == "lost"


def test_closing_finishes_accepted_work(detector):
    futures = [detector.batcher.submit(JOB) for _ in range(10)]
    detector.close()
    assert [len(future.result(0)) for future in futures] == [1] * 10
    with pytest.raises(BusyError):
        detector.batcher.submit(JOB)


def test_unequal_devices_each_work_at_their_own_pace_and_batch_size(tmp_path, backend, monkeypatch):
    """As a GPU and a DLA do. Two real engines; the second is held back and takes one picture at a time."""
    module = cpu if backend == "cpu" else trt
    files = [write_one_box_model(tmp_path / f"{batch}.onnx", batch=batch) for batch in (2, 1)]
    (fast, *spares), (slow, *more_spares) = (
        module.open_lanes(open_model(ModelSettings(model=file, max_batch=1))) for file in files
    )
    for spare in (*spares, *more_spares):
        spare.close()
    done = Counter()
    for lane, delay in [(fast, 0), (slow, 0.3)]:

        def detect(jobs, lap, lane=lane, delay=delay, real=lane.detect):
            assert len(jobs) <= lane.max_batch
            time.sleep(delay)
            done[lane] += len(jobs)
            return real(jobs)

        lane.detect = detect
    monkeypatch.setattr(module, "open_lanes", lambda model: [fast, slow])
    with Detector(files[0], backend=backend) as detector:
        futures = [detector.batcher.submit(JOB) for _ in range(60)]
        assert [len(future.result(60)) for future in futures] == [1] * 60
    assert done[fast] > 2 * done[slow] > 0


def test_a_camera_goes_before_uploads_that_have_just_had_their_turn_but_does_not_starve_them(tmp_path):
    order, cameras = [], iter(range(4))
    with Detector(write_one_box_model(tmp_path / "m.onnx", batch=1), backend="cpu") as detector:
        batcher, detect_on = detector.batcher, detector.model.detect_on

        def detect_while_a_frame_arrives(lane, jobs):
            order.append("upload" if jobs[0] is JOB else "camera")
            if (camera := next(cameras, None)) is not None:
                batcher.submit(Job(JOB.frame), slot=camera)
            return detect_on(lane, jobs)

        detector.model.detect_on = detect_while_a_frame_arrives
        with detector.model.lane():
            with detector.model.lane():
                uploads = [batcher.submit(JOB) for _ in range(4)]
            uploads[-1].result(30)
    assert order[:4] == ["upload", "camera", "upload", "camera"]
