"""How a network's output grids are read: what cluster.cu and its twin are both told."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import NamedTuple

from gridsight.core.layout import Layout
from gridsight.settings.model import ClassRules, Clustering, ModelSettings


class GridSpec(NamedTuple):
    """A box's edge is `stride * (column or row) + offset + gain * value`."""

    rows: int
    columns: int
    stride: int
    width: int
    height: int
    box_channels: int
    offset: float
    gains: tuple[float, float, float, float]

    @classmethod
    def of(cls, layout: Layout, settings: ModelSettings) -> GridSpec:
        shape = layout.rows, layout.columns, layout.stride, layout.width, layout.height, layout.boxes.shape[1]
        if settings.box_coding == "digits":
            return cls(*shape, offset=0, gains=(1, 1, 1, 1))
        scale = settings.box_scale
        return cls(*shape, offset=settings.box_offset, gains=(-scale, -scale, scale, scale))


class Grouping(IntEnum):
    NONE = 0
    TAO_DBSCAN = 1
    DEEPSTREAM_DBSCAN = 2
    RECTANGLES = 3


_STEPS: dict[Clustering, tuple[bool, Grouping, bool]] = {
    "nms": (True, Grouping.NONE, True),
    "dbscan": (True, Grouping.TAO_DBSCAN, False),
    "hybrid": (True, Grouping.TAO_DBSCAN, True),
    "deepstream-nms": (False, Grouping.NONE, True),
    "deepstream-dbscan": (False, Grouping.DEEPSTREAM_DBSCAN, False),
    "deepstream-hybrid": (False, Grouping.DEEPSTREAM_DBSCAN, True),
    "group-rectangles": (False, Grouping.RECTANGLES, False),
    "none": (False, Grouping.NONE, False),
}


class Method(NamedTuple):
    """One class's clustering, as steps: gather cells, group them, then average the groups or run NMS."""

    tao: bool
    """TAO lists cells by column, keeps `>`, never clips and adds 1 to NMS's sizes. DeepStream differs in each."""
    grouping: Grouping
    nms: bool
    threshold: float
    coverage_threshold: float
    nms_iou: float
    eps: float
    min_samples: float
    min_coverage_sum: float
    min_cluster_height: float

    @classmethod
    def of(cls, rules: ClassRules) -> Method:
        tao, grouping, nms = _STEPS[rules.clustering]
        # Both quirks are upstream's: TAO reads anything under 1 as 1, and DeepStream skips grouping at 0.
        min_samples = max(int(rules.min_samples), 1) if tao else int(rules.min_samples)
        return cls(
            tao,
            grouping if min_samples else Grouping.NONE,
            nms,
            rules.threshold,
            rules.coverage_threshold if rules.enabled else math.inf,
            rules.nms_iou,
            rules.eps,
            min_samples,
            rules.min_coverage_sum,
            rules.min_cluster_height,
        )
