"""First-generation DetectNet, as DIGITS trained it: how it is fed and read."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from gridsight.core.errors import ModelError
from gridsight.engines.caffe.graph import Blob
from gridsight.engines.caffe.prototxt import CaffeLayer

CLUSTERING_LAYER = "Python/ClusterDetections"
# Deployed copies often have that layer cut off. They get the blobs' usual names, and DIGITS' usual values.
_USUAL_BLOBS = ["coverage", "bboxes"]
_USUAL_VALUES = ["0.6", "3", "0.02", "22"]
# DIGITS' template has this least height, for the cars of KITTI. Networks for small things inherit it unedited, and it
# would drop most of what they find, so only another value counts as the author's choice.
_TEMPLATE_HEIGHT = 22


def digits_settings(layers: Sequence[CaffeLayer], blobs: Mapping[str, Blob]) -> dict[str, Any]:
    """Model settings; none for any other network."""
    layer = next((layer for layer in layers if layer.type == CLUSTERING_LAYER), None)
    if layer is None and not all(name in blobs and len(blobs[name].shape) == 4 for name in _USUAL_BLOBS):
        return {}
    try:
        coverage, boxes = (name for name in (layer.bottoms if layer else _USUAL_BLOBS) if name in blobs)
        # The first three, the input's size and the stride, follow from the shapes.
        threshold, members, eps, height = map(
            float, layer.message.python_param.param_str.split(",")[3:7] if layer else _USUAL_VALUES
        )
    except ValueError:
        raise ModelError(
            "ClusterDetections needs coverage and boxes as its bottoms, and a param_str of width, height, stride, "
            "coverage threshold, group threshold, eps and least height"
        ) from None
    return {
        "tensors": {"coverage": coverage, "boxes": boxes},
        "channel_order": "bgr",
        "scale": 1,
        "box_coding": "digits",
        "clustering": "group-rectangles",
        "coverage_threshold": threshold,
        "threshold": threshold,
        "min_samples": members,
        "eps": eps,
        **({} if height == _TEMPLATE_HEIGHT else {"min_cluster_height": height}),
    }
