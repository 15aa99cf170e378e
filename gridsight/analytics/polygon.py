"""A point against a polygon.

OpenCV's test lets go of the interpreter lock at each call, and with many cameras a thread waits long to get it back.
"""

from __future__ import annotations

import math
from typing import Sequence


class Polygon:
    def __init__(self, corners: Sequence[tuple[float, float]]) -> None:
        ends = zip(corners, [*corners[1:], corners[0]])
        self._edges = [(*start, *end) for start, end in ends]

    def holds(self, x: float, y: float) -> bool:
        """By the number of edges to the point's right."""
        inside = False
        for x1, y1, x2, y2 in self._edges:
            if (y1 > y) != (y2 > y) and x < x1 + (y - y1) * (x2 - x1) / (y2 - y1):
                inside = not inside
        return inside

    def distance(self, x: float, y: float) -> float:
        """To the nearest edge."""
        nearest = math.inf
        for x1, y1, x2, y2 in self._edges:
            across, down = x2 - x1, y2 - y1
            along = ((x - x1) * across + (y - y1) * down) / (across * across + down * down or 1)
            along = min(max(along, 0), 1)
            nearest = min(nearest, math.hypot(x1 + along * across - x, y1 + along * down - y))
        return nearest
