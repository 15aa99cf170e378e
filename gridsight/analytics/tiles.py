"""Looks at a large picture in overlapping parts, and makes one result of theirs."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Sequence

import numpy as np

from gridsight.analytics.boxes import areas, best_first, joined, overlaps
from gridsight.core.detections import Detections
from gridsight.core.job import Rect

# A box within this share of a tile's size from a seam may be cut by it.
_SEAM = 0.01
_SAME_IOU, _PIECE_INSIDE, _PIECES_ALIGNED = 0.4, 0.6, 0.8


@lru_cache(maxsize=64)
def lay_tiles(size: tuple[int, int], network: tuple[int, int], per_side: int, overlap: float) -> tuple[Rect, ...]:
    """The whole picture, then its tiles. None is smaller than the network's input, which would show no more."""
    columns, rows = (_spans(length, smallest, per_side, overlap) for length, smallest in zip(size, network))
    tiles = [Rect(x, y, width, height) for y, height in rows for x, width in columns]
    return (Rect(0, 0, *size), *(tiles if len(tiles) > 1 else ()))


def _spans(length: int, smallest: int, most: int, overlap: float) -> list[tuple[int, int]]:
    count = max(1, min(most, math.floor((length / smallest - overlap) / (1 - overlap))))
    span = min(length, math.ceil(length / (count - (count - 1) * overlap)))
    return [(round(start), span) for start in np.linspace(0, length - span, count).tolist()]


def merge_tiles(parts: Sequence[Detections], tiles: Sequence[Rect]) -> Detections:
    """Boxes of one tile never suppress each other: the model's own clustering has judged those."""
    found = joined(parts)
    source = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    origin, size = np.array(tiles).reshape(-1, 2, 2)[source].transpose(1, 0, 2)
    boxes, end = found.boxes, origin + size
    at_start = (origin > 0) & (boxes[:, :2] < origin + _SEAM * size)
    at_end = (end < (found.width, found.height)) & (boxes[:, 2:] > end - _SEAM * size)
    cut = (at_start | at_end).any(axis=1)

    kept = []
    waiting = np.lexsort((-found.confidence, cut))
    while len(waiting):
        row, waiting = waiting[0], waiting[1:]
        kept.append(row)
        while True:
            box, others = boxes[row], boxes[waiting]
            sides = overlaps(box, others)
            shared = sides.prod(axis=1)
            same = shared > _SAME_IOU * (areas(box) + areas(others) - shared)
            same |= cut[waiting] & (shared > _PIECE_INSIDE * areas(others))
            if cut[row]:
                shorter = np.minimum(box[2:] - box[:2], others[:, 2:] - others[:, :2])
                same |= (shared > 0) & (sides > _PIECES_ALIGNED * shorter).any(axis=1)
            same &= (found.class_id[waiting] == found.class_id[row]) & (source[waiting] != source[row])
            waiting = waiting[~same]
            if not (cut[row] and same.any()):
                break
            # Pieces of an object that no tile holds whole. The grown box may reach further ones.
            pieces = np.vstack([box, others[same]])
            boxes[row] = *pieces[:, :2].min(axis=0), *pieces[:, 2:].max(axis=0)
    return best_first(found[np.array(kept, np.intp)])
