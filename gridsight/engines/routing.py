"""Finds the nodes of an ONNX graph that custom layers serve, and rewrites them as TensorRT plugins."""

from __future__ import annotations

import math
from contextlib import contextmanager
from typing import Any, Callable, Iterator, NamedTuple

import onnx
from onnx import TensorProto, helper

from gridsight.core.errors import ModelError, SettingsError
from gridsight.kernels.plugins import LAYERS, Kind, Layer, require
from gridsight.kernels.plugins.layer import PREFIX, Shape

DOMAIN = "gridsight"
_STANDARD = ("", "ai.onnx")
# The sizes of Spec in wrapper.cu.
_MAX_TENSORS, _MAX_RANK, _MAX_SETTINGS = 8, 4, 32
# Shape inference reads the values of small constants only.
_SMALL = 64


class Routed(NamedTuple):
    layer: Layer
    shapes: list[Shape]
    """Of the outputs; -1-k is the first axis of input k."""


def is_custom(node: onnx.NodeProto) -> bool:
    """Whether neither runtime has it. Exporters put Correlation in a domain of their own choice."""
    return node.domain == DOMAIN or node.op_type == "Correlation"


def needs_plugin(node: onnx.NodeProto) -> bool:
    if node.domain not in _STANDARD or is_custom(node):
        return is_custom(node)
    if node.op_type == "GridSample":
        # Opset 20 renamed bilinear, and TensorRT 8 reads a mode that it does not know as nearest.
        return _attributes(node).get("mode") == "linear"
    return node.op_type in ("MaxUnpool", "MaxRoiPool") or (node.op_type == "MaxPool" and len(node.output) > 1)


@contextmanager
def blame(node: onnx.NodeProto) -> Iterator[None]:
    try:
        yield
    except (ModelError, SettingsError) as error:
        raise ModelError(f"the {node.op_type} node '{node.name or node.output[0]}': {error}") from None


class Analysis:
    """The layers of the chosen nodes, and every tensor's type. ONNX's inference alone stops at a custom node."""

    def __init__(self, model: onnx.ModelProto, chosen: Callable[[onnx.NodeProto], bool]) -> None:
        self._outline = _outline(model)
        self._infer()
        self.routed: dict[int, Routed] = {}
        """By the node's position."""
        for position, node in enumerate(model.graph.node):
            if chosen(node):
                with blame(node):
                    self.routed[position] = self._route(node)
                self._infer()

    def _route(self, node: onnx.NodeProto) -> Routed:
        name, attributes, inputs = node.op_type, _attributes(node), list(filter(None, node.input))
        if node.domain in _STANDARD:
            if name == "MaxPool":
                name = "MaxPoolWithMask"
                require(not attributes.pop("storage_order", 0), "column-major indices are not supported")
                require(attributes.pop("auto_pad", "NOTSET") in ("NOTSET", "VALID"), "give pads in place of auto_pad")
            elif name == "MaxUnpool" and len(inputs) == 3:
                attributes["size"] = self._shape(_size_probe(inputs.pop()), 0)[2:]
            elif name == "GridSample":
                attributes["mode"] = "bilinear"
        require(name in LAYERS, f"there is no such layer; there are {', '.join(sorted(LAYERS))}")
        layer = LAYERS[name].parse(attributes, "its attributes")
        counts = len(layer.inputs), len(layer.outputs)
        require((len(inputs), len(node.output)) == counts, "it must have {} input(s) and {} output(s)".format(*counts))
        shapes = layer.shapes(*(self._shape(tensor, index) for index, tensor in enumerate(inputs)))
        real = self.types[inputs[0]].elem_type
        for output, kind, shape in zip(node.output, layer.outputs, shapes):
            element = {Kind.REAL: real, Kind.COORDINATES: TensorProto.FLOAT, Kind.INDICES: TensorProto.INT64}[kind]
            self._declare(helper.make_tensor_value_info(output, element, [n if n >= 0 else None for n in shape]))
        return Routed(layer, shapes)

    def _shape(self, tensor: str, index: int) -> Shape:
        sizes = [size.dim_value for size in self.types[tensor].shape.dim] if tensor in self.types else []
        require(
            bool(sizes) and all(size > 0 for size in sizes[1:]),
            f"the size of '{tensor}' cannot be inferred; export the model with only the first axis dynamic, and "
            "with its constants folded",
        )
        return (sizes[0] if sizes[0] > 0 else -1 - index, *sizes[1:])

    def _declare(self, value: onnx.ValueInfoProto) -> None:
        graph = self._outline.graph
        known = [other for other in (*graph.value_info, *graph.output) if other.name == value.name]
        for other in known or [graph.value_info.add()]:
            other.CopyFrom(value)

    def _infer(self) -> None:
        graph = onnx.shape_inference.infer_shapes(self._outline, data_prop=True).graph
        constants = [helper.make_tensor_value_info(one.name, one.data_type, one.dims) for one in graph.initializer]
        values = (*graph.input, *graph.value_info, *graph.output, *constants)
        self.types = {value.name: value.type.tensor_type for value in values}


def route(model: onnx.ModelProto) -> tuple[onnx.ModelProto, list[Layer]]:
    """A copy with plugin nodes in place of those that TensorRT cannot take, and their layers."""
    routed = Analysis(model, needs_plugin).routed
    result = onnx.ModelProto()
    result.CopyFrom(model)
    del result.graph.node[:]
    narrow: dict[str, str] = {}  # the INT32 form of each tensor of indices
    for position, node in enumerate(model.graph.node):
        if position not in routed:
            result.graph.node.append(node)
            continue
        layer = routed[position].layer
        inputs, outputs = list(node.input[: len(layer.inputs)]), list(node.output)
        before, after = [], []
        for index, name in enumerate(inputs):
            if layer.inputs[index] == Kind.INDICES:
                if name not in narrow:
                    narrow[name] = f"{name}/int32"
                    before.append(helper.make_node("Cast", [name], [narrow[name]], to=TensorProto.INT32))
                inputs[index] = narrow[name]
        for index, name in enumerate(outputs):
            outputs[index] = name or f"{node.output[0]}/unused{index}"
            if name and layer.outputs[index] == Kind.INDICES:
                outputs[index] = narrow[name] = f"{name}/int32"
                after.append(helper.make_node("Cast", [narrow[name]], [name], to=TensorProto.INT64))
        operator = PREFIX + type(layer).__name__
        with blame(node):
            plugin = helper.make_node(operator, inputs, outputs, node.name, domain=DOMAIN, spec=_spec(routed[position]))
        result.graph.node.extend([*before, plugin, *after])
    _import_domains(result)
    return result, [one.layer for one in routed.values()]


def _spec(routed: Routed) -> list[int]:
    def padded(words: list[int], size: int) -> list[int]:
        limits = f"{_MAX_TENSORS} tensors of {_MAX_RANK} axes, and {_MAX_SETTINGS} settings"
        require(len(words) <= size, f"a plugin has at most {limits}")
        return words + [0] * (size - len(words))

    layer = routed.layer
    shapes = [word for shape in routed.shapes for word in padded([len(shape), *shape], 1 + _MAX_RANK)]
    return [
        len(layer.inputs),
        len(layer.outputs),
        *padded([int(kind) for kind in (*layer.inputs, *layer.outputs)], _MAX_TENSORS),
        *padded(shapes, _MAX_TENSORS * (1 + _MAX_RANK)),
        *padded(layer.words(), _MAX_SETTINGS),
    ]


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value for name, value in values.items()
    }


def _size_probe(shape_tensor: str) -> str:
    return f"{shape_tensor} as a shape"


def _outline(model: onnx.ModelProto) -> onnx.ModelProto:
    """The graph without its weights, which makes inference quick enough to repeat."""
    source = model.graph
    small = [one for one in source.initializer if math.prod(one.dims) <= _SMALL]
    inputs = {value.name: value for value in source.input}
    for one in source.initializer:
        if math.prod(one.dims) > _SMALL:
            inputs[one.name] = helper.make_tensor_value_info(one.name, one.data_type, one.dims)
    graph = helper.make_graph([], "outline", [*inputs.values()], source.output, small, value_info=source.value_info)
    probed = set()
    for node in source.node:
        copy = graph.node.add()
        copy.CopyFrom(node)
        if node.domain in _STANDARD and is_custom(node):
            copy.domain = DOMAIN
        for size in node.input[2:] if node.op_type == "MaxUnpool" else ():
            if size and size not in probed:
                probed.add(size)
                graph.node.append(helper.make_node("ConstantOfShape", [size], [_size_probe(size)]))
    outline = helper.make_model(graph, opset_imports=model.opset_import, functions=model.functions)
    _import_domains(outline)
    return outline


def _import_domains(model: onnx.ModelProto) -> None:
    missing = {node.domain for node in model.graph.node} - {one.domain for one in model.opset_import} - {*_STANDARD}
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in sorted(missing))
