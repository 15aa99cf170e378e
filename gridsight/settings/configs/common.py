"""What DeepStream's and TAO's files have in common."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from gridsight.settings.model import ClassRules
from gridsight.settings.paths import is_file

# Every NVIDIA runtime assumes these.
BOX_CODING = {"box_coding": "detectnet_v2", "box_scale": 35.0, "box_offset": 0.5}

_NO_EFFECT = {
    **dict.fromkeys(("threshold", "coverage_threshold", "eps", "min_samples", "min_coverage_sum"), 0),
    **dict.fromkeys(("min_cluster_height", "min_width", "min_height", "roi_top", "roi_bottom"), 0),
    **dict.fromkeys(("top_k", "max_width", "max_height")),
    "enabled": True,
    "nms_iou": 0.3,
}


def complete_rules(origin: str, **rules: Any) -> dict[str, Any]:
    """Every rule, so that neither gridsight's defaults nor a model's own add to what the file says."""
    for key in ("threshold", "coverage_threshold"):
        # A threshold above 1 is the usual way to turn a class off.
        if rules.get(key, 0) > 1:
            rules.update({key: 1, "enabled": False})
    return ClassRules.parse({**_NO_EFFECT, **rules}, origin).given()


def with_exceptions(shared: dict[str, Any], classes: dict[Any, dict[str, Any]]) -> dict[str, Any]:
    """The shared rules, and for each class only those that differ."""
    differing = {key: {k: v for k, v in rules.items() if v != shared[k]} for key, rules in classes.items()}
    return {**shared, "classes": {key: rules for key, rules in differing.items() if rules}}


def just_above(limit: float) -> float:
    """`threshold` keeps a confidence that equals it; this one does not keep `limit`."""
    return float(str(np.nextafter(np.float32(limit), np.float32(np.inf)))) if 0 < limit <= 1 else limit


def beside(config: Path, name: str) -> Path | None:
    return config.resolve().parent / name if name else None


def choose_model(
    *, onnx: Path | None, caffe: Path | None, prototxt: Path | None, engine: Path | None, closed: Path | None
) -> dict[str, Any]:
    """A source model runs on any backend and TensorRT, so it comes before an engine. A `closed` one never runs."""
    usable = [path for path in (onnx, caffe, engine) if path]
    # With nothing there, name the file whose absence or format explains most.
    named = [path for path in (onnx, caffe, closed, engine) if path]
    model = next((path for path in usable if is_file(path)), named[0] if named else None)
    if model is None:
        return {}
    return {"model": model, "prototxt": prototxt} if model == caffe and prototxt else {"model": model}
