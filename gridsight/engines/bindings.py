"""Finds a DetectNet's three tensors by name, and checks that their shapes agree."""

from __future__ import annotations

import re
from typing import Sequence

from gridsight.core.errors import ModelError
from gridsight.core.layout import Layout, Tensor
from gridsight.settings.model import ModelSettings

_KNOWN_NAMES = {
    "coverage": ("output_cov/Sigmoid", "output_cov", "conv2d_cov/Sigmoid", "conv2d_cov", "coverage"),
    "boxes": ("output_bbox/BiasAdd", "output_bbox", "conv2d_bbox/BiasAdd", "conv2d_bbox", "bboxes"),
}
_DIGITS_BOXES = "bboxes"


def find_layout(tensors: Sequence[Tensor], settings: ModelSettings) -> Layout:
    try:
        layout = Layout(*(_find(tensors, role, settings) for role in ("input", "coverage", "boxes")))
        _check(layout, tensors, settings)
    except ModelError as error:
        found = "".join(f"\n  {tensor}" for tensor in tensors)
        raise ModelError(f"{settings.model} cannot be read as a DetectNet: {error}. Its tensors:{found}") from None
    return layout


def _bare(name: str) -> str:
    return re.sub(r":0$", "", name)


def _find(tensors: Sequence[Tensor], role: str, settings: ModelSettings) -> Tensor:
    candidates = [tensor for tensor in tensors if tensor.is_input == (role == "input")]
    given = getattr(settings.tensors, role)
    if role == "input" and given is None and len(candidates) == 1:
        return candidates[0]
    names = (given,) if given else _KNOWN_NAMES.get(role, ("input_1",))
    for name in names:
        for tensor in candidates:
            if _bare(tensor.name) == _bare(name):
                return tensor
    raise ModelError(f"no {role} tensor is named {' or '.join(names)}; name it with the setting tensors.{role}")


def _check(layout: Layout, tensors: Sequence[Tensor], settings: ModelSettings) -> None:
    if sum(tensor.is_input for tensor in tensors) != 1:
        raise ModelError("it must have one input")
    for tensor in (layout.input, layout.coverage, layout.boxes):
        if len(tensor.shape) != 4 or min(tensor.shape[1:]) < 1:
            raise ModelError(f"'{tensor.name}' must be N x channels x height x width, with only N dynamic")
        if tensor.dtype not in ("float32", "float16"):
            raise ModelError(f"'{tensor.name}' must be float32 or float16")
    if layout.coverage.dtype != layout.boxes.dtype:
        raise ModelError("coverage and boxes must have the same type")
    if layout.channels not in (1, 3):
        raise ModelError("the input must have 1 or 3 channels, before its height and width")
    if _bare(layout.boxes.name) == _DIGITS_BOXES and "box_coding" not in settings.model_fields_set:
        # The two codings have the same shapes, and a wrong guess gives plausible, wrong boxes.
        raise ModelError("'bboxes' suggests a first-generation DetectNet; set box_coding to digits or detectnet_v2")
    expected = {4 * layout.classes, 4} if settings.box_coding == "digits" else {4 * layout.classes}
    if layout.boxes.shape[1] not in expected:
        raise ModelError(f"{layout.classes} coverage channel(s) need {4 * layout.classes} box channels")
    if layout.boxes.shape[2:] != layout.coverage.shape[2:]:
        raise ModelError("coverage and boxes must have the same grid")
    if abs(layout.height / layout.stride - layout.rows) >= 1 or abs(layout.width / layout.stride - layout.columns) >= 1:
        raise ModelError(
            f"no one stride takes the {layout.width}x{layout.height} input to the {layout.columns}x{layout.rows} grid"
        )
