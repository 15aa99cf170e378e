"""Output grids to final boxes: the NumPy twin of cluster.cu.

Every comparison is made in float32, in the kernel's order of operations, so that both agree at a threshold.
"""

from __future__ import annotations

from typing import Any, Callable, Iterator, Sequence, Union

import numpy as np
from numpy import float32
from numpy.typing import NDArray

from gridsight.kernels.grid import GridSpec, Grouping, Method

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
Linked = Callable[[Floats, Floats], Mask]

Rows = Floats
"""A row per box, in any order: x1, y1, x2, y2 in the network's pixels, then the columns named below."""
CONFIDENCE, CLASS_ID, PICTURE, ORDER, ROW_SIZE = 4, 5, 6, 7, 8

_NOISE = -1
_SANE = 1e7  # NaN and infinity fail `< _SANE` too
_DEEPSTREAM_MAX_SIZE_PER_HIT = 60
_BAND = 128
_MOST_TABLED = 4096  # boxes; their table takes 17 MB


def cluster(
    coverage: NDArray[Any],
    boxes: NDArray[Any],
    grid: GridSpec,
    methods: Sequence[Method],
    thresholds: Sequence[float | None],
) -> Rows:
    """A picture's threshold, unless None, replaces those of the methods."""
    rows = [np.empty((0, ROW_SIZE), float32)]
    for picture, threshold in enumerate(thresholds):
        for class_id, method in enumerate(methods):
            if threshold is not None:
                method = method._replace(threshold=threshold)
            channel = 4 * class_id % grid.box_channels
            cells = _gather(coverage[picture, class_id], boxes[picture, channel : channel + 4], grid, method)
            if len(cells[0]):
                found, confidence, order = _cluster_cells(*cells, method)
                ids = np.broadcast_to([class_id, picture], (len(order), 2))
                table = np.column_stack([found, confidence, ids, order]).astype(float32)
                rows.append(table[confidence >= float32(method.threshold)])
    return np.concatenate(rows)


def _gather(coverage: NDArray[Any], values: NDArray[Any], grid: GridSpec, method: Method) -> tuple[Floats, Floats]:
    coverage, floor = coverage.astype(float32), float32(method.coverage_threshold)
    # Plain NMS never lets a weaker cell affect a stronger one, so those under the threshold can go now.
    least = float32(method.threshold if method.grouping == Grouping.NONE else 0)
    lit = (coverage < _SANE) & (coverage >= least) & (coverage > floor if method.tao else coverage >= floor)
    row, column = np.nonzero(lit.T)[::-1] if method.tao else np.nonzero(lit)
    centers = (np.column_stack([column, row] * 2) * grid.stride).astype(float32) + float32(grid.offset)
    with np.errstate(over="ignore", invalid="ignore"):
        boxes = centers + np.array(grid.gains, float32) * values[:, row, column].T.astype(float32)
    keep = (np.abs(boxes) < _SANE).all(axis=1)
    if not method.tao:
        size = np.array([grid.width, grid.height] * 2, float32)
        boxes = np.where(boxes >= size, size - 1, np.maximum(boxes, 0))
        keep &= (boxes[:, 2:] >= boxes[:, :2]).all(axis=1)
    return boxes[keep], coverage[row, column][keep]


def _cluster_cells(boxes: Floats, coverage: Floats, method: Method) -> tuple[Floats, Floats, Indices]:
    """Boxes, their confidence, and the cell that leads each."""
    if method.grouping == Grouping.RECTANGLES:
        return _group_rectangles(boxes, coverage, method)
    kept = np.arange(len(boxes))
    if method.grouping != Grouping.NONE:
        labels = (_tao_dbscan if method.tao else _deepstream_dbscan)(boxes, coverage, method)
        means, peaks, leaders = _average(boxes, coverage, labels, method)
        if not method.nms:
            return means, peaks, leaders
        kept = kept[np.isin(labels, leaders) if method.tao else labels != _NOISE]
    if method.nms:
        kept = kept[coverage[kept] >= float32(method.threshold)]
        kept = kept[np.argsort(-coverage[kept], kind="stable")]
        overlapping = _pairs(boxes[kept], lambda a, b: _iou(a, b, plus=method.tao) > float32(method.nms_iou))
        kept = kept[np.unique(_take_greedily(overlapping, np.ones(len(kept), bool)))]
    return boxes[kept], coverage[kept], kept


def _iou(a: Floats, b: Floats, plus: float = 0, regulariser: float = 0) -> Floats:
    one = float32(plus)
    width = np.minimum(a[2], b[2]) - np.maximum(a[0], b[0]) + one
    height = np.minimum(a[3], b[3]) - np.maximum(a[1], b[1]) + one
    overlap = np.maximum(width, 0) * np.maximum(height, 0)
    areas = (a[2] - a[0] + one) * (a[3] - a[1] + one) + (b[2] - b[0] + one) * (b[3] - b[1] + one)
    iou: Floats = np.zeros_like(overlap)
    np.divide(overlap, areas - overlap + float32(regulariser), out=iou, where=overlap > 0)
    return iou


class _PairsOnDemand:
    """Stands in for a table that would be too large, and works out the rows that are asked for."""

    def __init__(self, boxes: Floats, linked: Linked) -> None:
        self._edges, self._linked, self._ids = np.ascontiguousarray(boxes.T), linked, np.arange(len(boxes))

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, rows: int | slice | list[int]) -> Mask:
        ids = np.atleast_1d(self._ids[rows])
        pairs = self._linked(self._edges[:, ids, None], self._edges[:, None, :])
        pairs[np.arange(len(ids)), ids] = True
        return pairs[0] if isinstance(rows, int) else pairs


Pairs = Union[Mask, _PairsOnDemand]
"""Which boxes are linked, each to itself too. Read at most a band of rows at a time."""


def _pairs(boxes: Floats, linked: Linked) -> Pairs:
    """A band at a time keeps the temporaries in the cache."""
    if len(boxes) > _MOST_TABLED:
        return _PairsOnDemand(boxes, linked)
    edges = np.ascontiguousarray(boxes.T)
    pairs = np.eye(len(boxes), dtype=bool)
    for start in range(0, len(boxes), _BAND):
        pairs[start : start + _BAND] |= linked(edges[:, start : start + _BAND, None], edges[:, None, :])
    return pairs


def _bands(pairs: Pairs) -> Iterator[Mask]:
    return (pairs[start : start + _BAND] for start in range(0, len(pairs), _BAND))


def _connect(pairs: Pairs, members: Mask) -> Indices:
    """Labels each connected set of members by its lowest index; a neighbour joins the first that touches it."""
    labels = np.full(len(pairs), _NOISE, np.intp)
    for seed in np.flatnonzero(members).tolist():
        frontier = [seed] if labels[seed] == _NOISE else []
        while frontier:
            reached = pairs[frontier[:_BAND]].any(axis=0) & (labels == _NOISE)
            labels[reached] = seed
            frontier = frontier[_BAND:] + np.flatnonzero(reached & members).tolist()
    return labels


def _take_greedily(pairs: Pairs, members: Mask) -> Indices:
    """In order, each member that is still free leads the free members linked to it."""
    labels, free = np.full(len(pairs), _NOISE, np.intp), members.copy()
    for leader in range(len(pairs)):
        if free[leader]:
            taken = pairs[leader] & free
            labels[taken] = leader
            free ^= taken
    return labels


def _tao_dbscan(boxes: Floats, coverage: Floats, method: Method) -> Indices:
    near = _pairs(boxes, lambda a, b: 1 - _iou(a, b, regulariser=0.01) <= float32(method.eps))
    weights = np.concatenate([np.einsum("ij,j->i", band, coverage, dtype=np.float64) for band in _bands(near)])
    return _connect(near, weights >= method.min_samples)


def _deepstream_dbscan(boxes: Floats, coverage: Floats, method: Method) -> Indices:
    """Unlike textbook DBSCAN, only dense boxes join, and a cluster stops growing after one hop."""
    near = _pairs(boxes, lambda a, b: 1 - _iou(a, b) < float32(method.eps))
    neighbours = np.concatenate([band.sum(axis=1) for band in _bands(near)])
    return _take_greedily(near, neighbours >= method.min_samples)


def _totals(labels: Indices, values: NDArray[Any], coverage: Floats) -> tuple[Indices, NDArray[Any], Floats, Indices]:
    """Per group: its leader, the sums of the columns of `values`, its peak coverage and its size."""
    grouped = labels != _NOISE
    leaders, group, members = np.unique(labels[grouped], return_inverse=True, return_counts=True)
    sums = np.column_stack([np.bincount(group, column) for column in values[grouped].T])
    peaks = np.zeros(len(leaders), float32)
    np.maximum.at(peaks, group, coverage[grouped])
    return leaders, sums, peaks, members


def _average(boxes: Floats, coverage: Floats, labels: Indices, method: Method) -> tuple[Floats, Floats, Indices]:
    weights = coverage.astype(np.float64)[:, None]
    leaders, sums, peaks, members = _totals(labels, np.hstack([boxes * weights, weights]), coverage)
    total = sums[:, 4]
    with np.errstate(invalid="ignore"):
        means = (sums[:, :4] / total[:, None]).astype(float32)
        width, height = (means[:, 2:] - means[:, :2]).T
        if method.tao:
            keep = height > float32(method.min_cluster_height)
        else:
            keep = np.sqrt(width * height) / (members + 1).astype(float32) <= _DEEPSTREAM_MAX_SIZE_PER_HIT
    keep &= (total > 0) & (total >= float(float32(method.min_coverage_sum)))
    return means[keep], peaks[keep], leaders[keep]


def _group_rectangles(boxes: Floats, coverage: Floats, method: Method) -> tuple[Floats, Floats, Indices]:
    """OpenCV's groupRectangles, which cannot say which cells made a group, and so gives no confidence."""
    eps = float32(method.eps)

    def alike(a: Floats, b: Floats) -> Mask:
        slack = eps * np.minimum(a[2:] - a[:2], b[2:] - b[:2]).sum(axis=0) * float32(0.5)
        return np.asarray(np.abs(a - b).max(axis=0) <= slack)

    def corners(rectangles: Floats) -> Floats:
        return np.hstack([rectangles[:, :2], rectangles[:, :2] + rectangles[:, 2:]])

    rectangles = np.trunc(np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]))
    labels = _connect(_pairs(corners(rectangles), alike), np.ones(len(boxes), bool))
    leaders, sums, peaks, members = _totals(labels, rectangles, coverage)
    means = corners(np.rint(sums.astype(float32) * (1 / members.astype(float32))[:, None]))
    large = members > method.min_samples
    leaders, means, peaks, members = leaders[large], means[large], peaks[large], members[large]

    margin = np.rint(eps * (means[:, 2:] - means[:, :2]))
    swallowed, ids = np.zeros(len(means), bool), np.arange(len(means))
    for start in range(0, len(means), _BAND):
        band = np.s_[start : start + _BAND]
        inside = (means[band, None, :2] >= means[:, :2] - margin) & (means[band, None, 2:] <= means[:, 2:] + margin)
        weaker = (members > np.maximum(3, members[band, None])) | (members[band, None] < 3)
        swallowed[band] = (inside.all(axis=2) & weaker & (ids[band, None] != ids)).any(axis=1)
    keep = ~swallowed & (means[:, 3] - means[:, 1] >= float32(method.min_cluster_height))
    return means[keep], peaks[keep], leaders[keep]
