import cv2
import numpy as np
import pytest

from gridsight.analytics.polygon import Polygon


@pytest.mark.parametrize("seed", range(10))
def test_it_agrees_with_opencv(seed):
    random = np.random.default_rng(seed)
    # On a coarse grid, so that corners repeat, edges cross or lie level, and points are level with corners.
    corners = random.integers(0, 6, (3 + seed, 2)).astype(np.float32)
    polygon = Polygon(corners.tolist())
    for x, y in zip(random.uniform(-1, 6, 200).tolist(), (random.integers(-2, 12, 200) / 2).tolist()):
        depth = cv2.pointPolygonTest(corners, (x, y), True)
        assert polygon.distance(x, y) == pytest.approx(abs(depth), abs=1e-5)
        assert abs(depth) < 1e-5 or polygon.holds(x, y) == (depth > 0)
