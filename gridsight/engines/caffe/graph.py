"""The ONNX graph that layer converters add to."""

from __future__ import annotations

from collections import Counter
from typing import Any, Callable, List, Mapping, NamedTuple, Sequence, Tuple

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper, numpy_helper

from gridsight.core.errors import ModelError
from gridsight.engines.routing import DOMAIN
from gridsight.kernels.plugins import Kind, Layer, require

Weights = Callable[[str, int, List[Tuple[int, ...]]], List[NDArray[np.float32]]]
"""From a layer's name, its turn among the layers of that name, and the shapes that it needs, to its arrays."""

_OPSETS = {"": 13, DOMAIN: 1}
_IR_VERSION = 7


class NeedsFixedBatch(Exception):
    """A layer treats the first axis as data, so the network keeps the batch size that its prototxt states."""


class Blob(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """-1 for a dynamic first axis."""
    element: int = TensorProto.FLOAT
    window: Mapping[str, Any] | None = None
    """Only for a pooling mask: the kernel, strides and pads that made it, and the size that was pooled."""

    def axis(self, index: int) -> int:
        """A Caffe axis that a layer works along, counted from the front."""
        require(-len(self.shape) <= index < len(self.shape), f"its bottom, of shape {self.shape}, has no axis {index}")
        if self.shape[index] < 0:
            raise NeedsFixedBatch
        return index % len(self.shape)


class Graph:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._model = helper.make_model(
            helper.make_graph([], "caffe", [], []),
            opset_imports=[helper.make_opsetid(*opset) for opset in _OPSETS.items()],
            ir_version=_IR_VERSION,
            producer_name="gridsight",
        )
        self._graph = self._model.graph
        self._vectors: dict[str, TensorProto] = {}
        self._turns: Counter[str] = Counter()
        self._count = 0
        self.layer = ""
        """The name of the layer being converted."""
        self.tops = 1
        """How many tops it has."""

    def weights(self, *shapes: Sequence[int]) -> list[NDArray[np.float32]]:
        """All the layer's arrays from the caffemodel, which must have these shapes."""
        require(all(size > 0 for shape in shapes for size in shape), f"its weights would have the shapes {shapes}")
        if not shapes:
            return []
        self._turns[self.layer] += 1
        return self._weights(self.layer, self._turns[self.layer] - 1, [tuple(shape) for shape in shapes])

    def node(self, operator: str, *inputs: Blob | ArrayLike, **attributes: Any) -> Blob:
        """Add an operator of ONNX opset 13. An input that is no blob becomes a float32 or an int64 constant."""
        return self.nodes(operator, 1, *inputs, **attributes)[0]

    def nodes(self, operator: str, count: int, *inputs: Blob | ArrayLike, **attributes: Any) -> list[Blob]:
        """The same, for an operator with `count` outputs."""
        blobs = [one if isinstance(one, Blob) else self._constant(np.asarray(one)) for one in inputs]
        node = self._add(operator, blobs, count, **attributes)
        types = {blob.name: _value(blob).type for blob in blobs}
        try:
            schema = onnx.defs.get_schema(operator, _OPSETS[""])
            values = {blob.name: self._vectors[blob.name] for blob in blobs if blob.name in self._vectors}
            inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, values)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise ModelError(f"{operator} cannot take the shapes {[blob.shape for blob in blobs]}: {error}") from None
        return [_blob(name, inferred[name].tensor_type) for name in node.output]

    def plugin(self, layer: Layer, *inputs: Blob) -> list[Blob]:
        """Add a custom layer."""
        shapes = layer.shapes(*(blob.shape for blob in inputs))
        node = self._add(type(layer).__name__, inputs, len(shapes), domain=DOMAIN, **layer.model_dump())
        elements = [TensorProto.INT64 if kind == Kind.INDICES else TensorProto.FLOAT for kind in layer.outputs]
        blobs = [Blob(*output) for output in zip(node.output, shapes, elements)]
        self._graph.value_info.extend(map(_value, blobs))
        return blobs

    def finish(self, inputs: Mapping[Blob, str], blobs: Mapping[str, Blob], outputs: Sequence[str]) -> onnx.ModelProto:
        """`inputs` gives the name of each dynamic first axis. Every blob's last value takes its Caffe name."""
        names = {blob.name: blob.name for blob in inputs}
        for name in outputs:
            blob = blobs[name]
            if blob.name in names:
                self.layer, blob = name, self.node("Identity", blob)
            # A blob that was changed in place cannot be both an input and an output in ONNX.
            names[blob.name] = f"{name}_out" if name in names else name
            self._graph.output.append(_value(blob._replace(name=names[blob.name])))
        for name, blob in blobs.items():
            if name not in names and name not in outputs:
                names.setdefault(blob.name, name)
        for node in self._graph.node:
            node.input[:], node.output[:] = (
                [names.get(one, one) for one in side] for side in (node.input, node.output)
            )
        for value in self._graph.value_info:
            value.name = names.get(value.name, value.name)
        used = {name for node in self._graph.node for name in node.input}
        self._graph.input.extend(_value(blob, axis) for blob, axis in inputs.items() if blob.name in used)
        return self._model

    def _add(self, operator: str, inputs: Sequence[Blob], count: int, **attributes: Any) -> onnx.NodeProto:
        outputs = [self._fresh_name() for _ in range(count)]
        node = helper.make_node(operator, [blob.name for blob in inputs], outputs, outputs[0], **attributes)
        self._graph.node.append(node)
        return node

    def _constant(self, array: NDArray[Any]) -> Blob:
        array = array.astype(np.int64 if array.dtype.kind in "iu" else np.float32, copy=False)
        tensor = numpy_helper.from_array(array, self._fresh_name())
        self._graph.initializer.append(tensor)
        if array.ndim <= 1:  # these can be sizes, scales or axes, which shape inference reads
            self._vectors[tensor.name] = tensor
        return Blob(tensor.name, array.shape, tensor.data_type)

    def _fresh_name(self) -> str:
        self._count += 1
        return f"{self.layer}#{self._count}"


def _value(blob: Blob, first_axis: str | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(blob.name, blob.element, [n if n >= 0 else first_axis for n in blob.shape])


def _blob(name: str, tensor: Any) -> Blob:
    shape = tuple(size.dim_value if size.HasField("dim_value") else -1 for size in tensor.shape.dim)
    require(tensor.HasField("shape"), "the shape of its top cannot be worked out")
    if any(not size.HasField("dim_value") for size in tensor.shape.dim[1:]):
        raise NeedsFixedBatch
    require(all(size > 0 for size in shape[1:]) and 0 not in shape, f"its top would have the shape {shape}")
    return Blob(name, shape, tensor.elem_type)
