from dataclasses import replace

import numpy as np
import pytest

from gridsight import open_video
from gridsight.analytics.gate import MotionGate
from gridsight.pipeline.brightness import brightness_rows


def opened(pictures, fps=10):
    gate = MotionGate(10)
    return [number for number, rows in enumerate(pictures) if gate.opens(rows.astype(np.uint8), number / fps)]


@pytest.mark.parametrize("fps", [30, 12.5, 10, 1.5])
def test_a_still_noisy_picture_is_refreshed_at_least_once_a_second(fps):
    random = np.random.default_rng(0)
    gaps = np.diff(opened((random.normal(100, 5, (108, 1920)) for _ in range(70)), fps)) / fps
    assert len(gaps) > 1 and gaps.min() > 0.6 and gaps.max() <= 1


def test_a_small_faint_newcomer_and_a_slow_change_open_it():
    pictures = np.full((6, 108, 1920), 40)
    pictures[3:, 50:54, 900:930] = 55
    assert opened(pictures) == [0, 3]
    assert opened(np.full((108, 1920), 40 + 3 * number) for number in range(9)) == [0, 4, 8]


def test_a_new_size_or_a_restarted_clock_opens_it():
    gate, rows = MotionGate(10), np.zeros((108, 768), np.uint8)
    steps = [(rows, 5), (rows, 5.1), (rows, 0), (rows[:1, :1], 0.1)]
    assert [gate.opens(*step) for step in steps] == [True, False, True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("clip", ["Retail02_short.mp4", "car-detection.mp4"])
def test_rows_from_the_gpu_are_those_of_the_host(data, clip):
    with open_video(data / "clips" / clip, decoder="nvdec") as video:
        frame = next(video)
        assert frame.pixels.gpu == 0
        on_host = replace(frame, pixels=frame.host_planes())
        np.testing.assert_array_equal(brightness_rows(frame, 108), brightness_rows(on_host, 108))
