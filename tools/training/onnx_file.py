"""The two things in an exported model that tuning changes: its input size and its settings."""

from __future__ import annotations

import json
from typing import Any

import onnx

# As in gridsight.engines.model_file, which training does not need installed.
_SETTINGS_KEY = "gridsight"
INPUT, COVERAGE, BOXES = "input_1", "output_cov/Sigmoid", "output_bbox/BiasAdd"
STRIDE, BOX_SCALE, BOX_OFFSET = 16, 35.0, 0.5


def set_size(model: onnx.ModelProto, width: int, height: int) -> None:
    for tensors, stride in ((model.graph.input, 1), (model.graph.output, STRIDE)):
        for tensor in tensors:
            rows, columns = tensor.type.tensor_type.shape.dim[2:]
            rows.dim_value, columns.dim_value = height // stride, width // stride


def set_settings(model: onnx.ModelProto, settings: dict[str, Any]) -> None:
    onnx.helper.set_model_props(model, {_SETTINGS_KEY: json.dumps(settings)})
