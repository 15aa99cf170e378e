"""Tells which frames of a fixed camera need the model."""

from __future__ import annotations

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

SAMPLED_ROWS = 108
"""About as many rows of a frame as the gate needs."""
_COLUMNS, _ROWS = 128, 54
_REFRESH_SECONDS = 1.000001
# An edge that sways within one cell moves no box, so it must change that cell by this many levels.
_SWAY_LEVELS = 5
_NEIGHBOURS = np.ones((3, 3), np.uint8)


class _Reference(NamedTuple):
    """The range of brightness that each cell may have."""

    lowest: NDArray[Any]
    highest: NDArray[Any]
    time: float


class MotionGate:
    """Compares with the frame that the model last saw, not with the previous one, so slow change adds up.

    Motion is a cell that is `level` brighter, or darker, than it and all its neighbours were.
    """

    def __init__(self, level: int) -> None:
        self._level = level
        self._reference: _Reference | None = None
        self._previous_time = 0.0

    def opens(self, rows: NDArray[Any], time: float) -> bool:
        """`rows` are evenly spaced rows of the frame's brightness."""
        # Each cell is a mean of many pixels, which evens out a sensor's noise. Whole factors are several times faster.
        across, down = max(1, rows.shape[1] // _COLUMNS), max(1, len(rows) // _ROWS)
        cells = cv2.resize(rows, None, fx=1 / across, fy=1 / down, interpolation=cv2.INTER_AREA).astype(np.int16)
        interval, self._previous_time = time - self._previous_time, time
        known = self._reference
        if (
            known
            and known.lowest.shape == cells.shape
            # The next frame would come too late.
            and 0 <= interval <= known.time + _REFRESH_SECONDS - time
            and ((known.lowest < cells) & (cells < known.highest)).all()
        ):
            return False
        sway = _SWAY_LEVELS * self._level
        lowest = np.maximum(cv2.erode(cells, _NEIGHBOURS) - self._level, cells - sway)
        highest = np.minimum(cv2.dilate(cells, _NEIGHBOURS) + self._level, cells + sway)
        self._reference = _Reference(lowest, highest, time)
        return True

    def reset(self) -> None:
        """The next frame passes."""
        self._reference = None
