from itertools import islice

import numpy as np
import pytest

from gridsight import Detector
from gridsight.analytics.tiles import lay_tiles, merge_tiles
from gridsight.core.frame import Frame
from gridsight.core.job import Job, Rect
from tests.analytics.mosaics import mosaics
from tests.analytics.scenes import detections
from tests.truth import count

SIZE = 3840, 2160
TILES = lay_tiles(SIZE, (640, 480), 4, 0.2)


@pytest.mark.parametrize("size", [SIZE, (1920, 1080), (1153, 7), (65535, 1900), (2000, 3001)])
def test_tiles_overlap_and_cover_the_picture(size):
    whole, *tiles = lay_tiles(size, (640, 480), 4, 0.2)
    assert whole == Rect(0, 0, *size) and 2 <= len(tiles) <= 16
    for axis in (0, 1):
        spans = sorted({(tile[axis], tile[axis] + tile[axis + 2]) for tile in tiles})
        assert spans[0][0] == 0 and spans[-1][1] == size[axis]
        assert all(end - later >= 0.19 * (end - start) for (start, end), (later, _) in zip(spans, spans[1:]))


def test_a_small_picture_is_not_tiled():
    assert lay_tiles((1000, 700), (640, 480), 4, 0.2) == (Rect(0, 0, 1000, 700),)


@pytest.mark.parametrize("whole_sees", [True, False])
def test_objects_on_seams_come_out_once_and_whole(whole_sees):
    random = np.random.default_rng(1)
    for _ in range(150):
        size = random.uniform(20, [40, 300, 1500][random.integers(3)], 2)
        corner = random.uniform(0, SIZE - size)
        box, parts = np.r_[corner, corner + size], []
        for x, y, width, height in TILES:
            piece = box.clip([x, y] * 2, [x + width, y + height] * 2)
            seen = (piece[2:] - piece[:2] > 4).all() and (whole_sees or width < SIZE[0])
            parts.append(detections([piece] if seen else [], random.uniform(0.3, 1), size=SIZE))
        merged = merge_tiles(parts, TILES)
        assert count(merged.boxes, [box], 0.9).tolist() == [1, 0], (box, merged.boxes)


def test_a_small_object_in_front_of_a_large_one_is_kept():
    parts = [detections([], size=SIZE)] * len(TILES)
    parts[:2] = detections([[100, 100, 1500, 1500]], size=SIZE), detections([[200, 200, 300, 300]], size=SIZE)
    assert len(merge_tiles(parts, TILES)) == 2


def test_a_newer_frame_replaces_all_waiting_tiles_but_never_half_of_them(red):
    jobs = [Job(Frame.from_array(np.zeros((48, 64, 3), np.uint8)))] * 30
    with red.model.lane(), red.model.lane():
        stale, begun = (red.batcher.submit_all(jobs, slot="door") for _ in range(2))
        other = red.batcher.submit(jobs[0], slot="yard")
    order = []
    for future in (other, begun[-1]):
        future.add_done_callback(order.append)
    begun[0].result(30)
    newest = red.batcher.submit_all(jobs, slot="door")
    assert all(future.cancelled() for future in stale)
    assert all(len(future.result(30)) == 0 for future in (*begun, *newest))
    assert order[0] is other


@pytest.mark.parametrize("number", [1, pytest.param(12, marks=pytest.mark.whole)])
def test_tiles_find_twice_as_many_plates_in_4k_mosaics(data, lpdnet, backend, number):
    pictures, truths = zip(*islice(mosaics(data), number))
    counts = []
    for tiles in (False, True):
        with Detector(lpdnet, backend=backend, tiles=tiles) as detector:
            counts.append(sum(count(found.boxes, truth) for found, truth in zip(detector(pictures), truths)))
    (plain, _), (tiled, extra) = counts
    print(f"of {9 * number} plates, found and extra: plain {counts[0]}, tiles {counts[1]}")
    assert tiled >= max(2 * plain, 4 * number) and extra < tiled / 2
