"""INT8 ranges: TensorRT's calibration cache, and the Q/DQ form of the same numbers."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any, Dict, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper, version_converter

from gridsight.core.errors import SettingsError

Ranges = Dict[str, float]
"""By tensor name, the magnitude that 127 stands for."""

_PER_CHANNEL_OPSET = 13
_LARGEST_SCALE = float(np.finfo(np.float32).max) / 127


class Cache(NamedTuple):
    ranges: Ranges
    holds_peaks: bool
    """MinMax calibration keeps each tensor's largest value. TensorRT's other methods cut the rare ones off."""


def read_cache(path: Path) -> Cache:
    try:
        return parse_cache(path.read_text("utf-8-sig"), path)
    except (OSError, UnicodeDecodeError) as error:
        raise SettingsError(f"cannot read the calibration cache {path} as text: {error}") from None


def parse_cache(text: str, path: Path) -> Cache:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not lines or not lines[0].upper().startswith("TRT-"):
        raise SettingsError(f"{path} is not a calibration cache: its first line must start with TRT-")
    ranges = {}
    for line in lines[1:]:
        name, _, digits = line.rpartition(":")
        try:
            (scale,) = struct.unpack(">f", bytes.fromhex(digits.strip().zfill(8)))
        except (ValueError, struct.error):
            raise SettingsError(f"{path}: '{line}' is not a tensor's name, a colon and a scale in hex") from None
        if 0 < scale < _LARGEST_SCALE:
            ranges[name.strip()] = 127 * scale
    return Cache(ranges, "MINMAX" in lines[0].upper())


def format_cache(ranges: Ranges) -> bytes:
    lines = [f"{name}: {struct.pack('>f', limit / 127).hex()}\n" for name, limit in ranges.items()]
    return "".join(["TRT-8502-MinMaxCalibration\n", *lines]).encode()


def is_quantized(graph: onnx.ModelProto) -> bool:
    return any(node.op_type == "QuantizeLinear" for node in graph.graph.node)


def quantized(graph: onnx.ModelProto, ranges: Ranges) -> onnx.ModelProto:
    """The graph with symmetric Q/DQ pairs before each convolution: the only way to INT8 from TensorRT 11 on."""
    opset = next(entry.version for entry in graph.opset_import if entry.domain in ("", "ai.onnx"))
    result: onnx.ModelProto = version_converter.convert_version(graph, max(opset, _PER_CHANNEL_OPSET))
    network = result.graph
    weights = {initializer.name: initializer for initializer in network.initializer}
    nodes: list[onnx.NodeProto] = []
    done: set[str] = set()

    def through_int8(name: str, limit: ArrayLike) -> str:
        if name not in done:
            done.add(name)
            scale = np.asarray(np.maximum(limit, 1e-12) / 127, np.float32)
            constants: dict[str, NDArray[Any]] = {
                f"{name}/scale": scale,
                f"{name}/zero": np.zeros(scale.shape, np.int8),
            }
            network.initializer.extend(numpy_helper.from_array(value, key) for key, value in constants.items())
            nodes.append(helper.make_node("QuantizeLinear", [name, *constants], [f"{name}/q"], axis=0))
            nodes.append(helper.make_node("DequantizeLinear", [f"{name}/q", *constants], [f"{name}/dq"], axis=0))
        return f"{name}/dq"

    for node in network.node:
        if node.op_type == "Conv" and node.input[0] in ranges and node.input[1] in weights:
            kernel = np.abs(numpy_helper.to_array(weights[node.input[1]]))
            node.input[0] = through_int8(node.input[0], ranges[node.input[0]])
            node.input[1] = through_int8(node.input[1], kernel.reshape(len(kernel), -1).max(axis=1))
        nodes.append(node)
    network.ClearField("node")
    network.node.extend(nodes)
    return result
