"""Runs a graph with custom nodes on the CPU: ONNX Runtime takes the stretches between them, and twins the nodes."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gridsight.core.errors import ModelError
from gridsight.engines.routing import Analysis, blame, is_custom
from gridsight.kernels.plugins import Kind, Layer
from gridsight.kernels.plugins.layer import Array

OpenSession = Callable[[onnx.ModelProto], Any]


def open_with_twins(model: onnx.ModelProto, open_session: OpenSession) -> Any:
    """A plain session where the graph has no custom node."""
    return TwinSession(model, open_session) if any(map(is_custom, model.graph.node)) else open_session(model)


class _Step(NamedTuple):
    inputs: Sequence[str]
    outputs: Sequence[str]
    run: Callable[[dict[str, Array]], Sequence[Array]]


class TwinSession:
    """Has the `run` of an ONNX Runtime session, and like it serves many threads."""

    def __init__(self, model: onnx.ModelProto, open_session: OpenSession) -> None:
        analysis, nodes = Analysis(model, is_custom), list(model.graph.node)
        weights = {weight.name: weight for weight in model.graph.initializer}
        last_read = {name: position for position, node in enumerate(nodes) for name in _reads([node])}
        last_read.update({output.name: len(nodes) for output in model.graph.output})

        def declared(name: str) -> onnx.ValueInfoProto:
            if name not in analysis.types:
                raise ModelError(f"the type of '{name}' cannot be inferred; is the node that makes it known to ONNX?")
            return helper.make_tensor_value_info(name, analysis.types[name].elem_type, None)

        self._steps: list[_Step] = []
        self._constants: dict[str, Array] = {}
        for custom, group in itertools.groupby(range(len(nodes)), analysis.routed.__contains__):
            positions = list(group)
            stretch = [nodes[position] for position in positions]
            made = [name for node in stretch for name in node.output]
            read = sorted(set(_reads(stretch)) - set(made))
            if custom:
                self._constants.update({name: numpy_helper.to_array(weights[name]) for name in read if name in weights})
                for position, node in zip(positions, stretch):
                    run = partial(_run_twin, analysis.routed[position].layer, node)
                    self._steps.append(_Step(node.input, node.output, run))
            elif outputs := [name for name in made if last_read.get(name, 0) > positions[-1]]:
                inputs, own = [name for name in read if name not in weights], [weights[n] for n in read if n in weights]
                graph = helper.make_graph(stretch, "stretch", [*map(declared, inputs)], [*map(declared, outputs)], own)
                part = helper.make_model(
                    graph, opset_imports=model.opset_import, ir_version=model.ir_version, functions=model.functions
                )
                self._steps.append(_Step(inputs, outputs, partial(open_session(part).run, outputs)))

    def run(self, names: Sequence[str], inputs: Mapping[str, Array]) -> list[Array]:
        values = {**self._constants, **inputs}
        for step in self._steps:
            values.update(zip(step.outputs, step.run({name: values[name] for name in step.inputs})))
        return [values[name] for name in names]


def _run_twin(layer: Layer, node: onnx.NodeProto, values: Mapping[str, Array]) -> list[Array]:
    arrays = [values[name] for name in node.input]
    wide: dict[Kind, Any] = {Kind.REAL: np.float32, Kind.COORDINATES: np.float32, Kind.INDICES: np.int64}
    with blame(node), np.errstate(all="ignore"):  # like a kernel, a twin takes NaN and infinity without a word
        layer.shapes(*(array.shape for array in arrays))
        results = layer.twin(*(array.astype(wide[kind], copy=False) for array, kind in zip(arrays, layer.inputs)))
        types = {**wide, Kind.REAL: arrays[0].dtype}
        return [np.ascontiguousarray(result, types[kind]) for result, kind in zip(results, layer.outputs)]


def _reads(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    """The nodes' inputs, and what the branches and loops among them take from outside."""
    for node in nodes:
        yield from filter(None, node.input)
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            own = {value.name for value in body.input} | {weight.name for weight in body.initializer}
            own.update(name for inner in body.node for name in inner.output)
            yield from (name for name in _reads(body.node) if name not in own)
