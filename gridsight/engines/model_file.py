"""Reads a model file, and the settings and labels that come with it."""

from __future__ import annotations

import json
import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import numpy_helper

from gridsight.core.errors import ModelError, SettingsError
from gridsight.core.layout import Tensor
from gridsight.engines.caffe import is_caffe, read_caffe
from gridsight.settings.configs import refuse_model_config
from gridsight.settings.labels import read_labels
from gridsight.settings.model import SETTINGS_METADATA_KEY, ClassRules, ModelSettings, class_id_of
from gridsight.settings.named import download_again
from gridsight.settings.resolve import resolve

log = logging.getLogger(__name__)

# A model may say how it is fed and read, but not name files or code to load.
_EMBEDDABLE = {
    *ClassRules.model_fields,
    *("labels", "tensors", "classes", "resize", "filter", "channel_order", "scale", "mean"),
    *("box_coding", "box_scale", "box_offset"),
}
_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
_ENGINE_MAGIC = (b"ptrt", b"ftrt")
_FREE_TEXT = ("doc_string", "metadata_props", "producer_name")
# What the onnx package raises for a damaged file.
_DAMAGE = (DecodeError, onnx.checker.ValidationError, ValueError, TypeError, LookupError)
_MAX_AXES = 8  # TensorRT's limit


@dataclass(frozen=True)
class ModelFile:
    path: Path
    settings: ModelSettings
    """The user's, over the model's own."""
    graph: onnx.ModelProto | None
    """None for a serialized TensorRT engine."""

    def labels(self, classes: int) -> tuple[str, ...]:
        given = self.settings.labels
        if given is None:
            return self._labels_beside(classes) or tuple(f"class{index}" for index in range(classes))
        labels = read_labels(given) if isinstance(given, Path) else given
        if len(labels) >= (self.settings.class_limit or classes):  # classes that are not read need no name
            labels = [*labels, *(f"class{index}" for index in range(len(labels), classes))]
        if len(labels) != classes:
            raise SettingsError(f"{self.path.name} has {classes} class(es), but the labels are {labels}")
        return tuple(labels)

    def _labels_beside(self, classes: int) -> tuple[str, ...]:
        """NVIDIA ships a label file beside each model. Take it when no other could be meant."""
        files = [path for path in self.path.parent.iterdir() if path.match("*[lL][aA][bB][eE][lL]*.[tT][xX][tT]")]
        labels = read_labels(files[0]) if len(files) == 1 else []
        if len(labels) != classes:
            return ()
        log.info("labels from %s: %s", files[0], ", ".join(labels))
        return tuple(labels)


def open_model(settings: ModelSettings) -> ModelFile:
    settings = resolve(settings)
    path = Path(str(settings.model))
    try:
        return _read(path, settings)
    except ModelError:
        refuse_model_config(path)
        if not download_again(path):
            raise
    return _read(path, settings)


def _read(path: Path, settings: ModelSettings) -> ModelFile:
    try:
        with path.open("rb") as file:
            if file.read(4) in _ENGINE_MAGIC or path.suffix.lower() in _ENGINE_SUFFIXES:
                return ModelFile(path, settings, None)
        graph = read_caffe(path, settings.prototxt) if is_caffe(path) else read_onnx(path)
    except OSError as error:
        raise ModelError(f"cannot read the model {path}: {error.strerror}") from None
    return ModelFile(path, settings.over(_embedded_settings(graph, path)), graph)


def read_onnx(path: Path) -> onnx.ModelProto:
    try:
        graph = onnx.load(str(path), format="protobuf")
        _check_names(graph)
        _check_parts(graph.graph)
        _widen_weights(graph.graph)
    except _DAMAGE as error:
        raise ModelError(f"{path} is not a whole ONNX file or a TensorRT engine ({error}); get it again") from None
    if not graph.graph.output:
        raise ModelError(f"{path} holds no network: it is empty, cut short or not an ONNX file")
    return graph


def _check_names(message: Message) -> None:
    """Protobuf hands over text that is not UTF-8 as bytes, on which all later steps would trip."""
    for field, value in message.ListFields():
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name not in _FREE_TEXT:
            for item in [value] if isinstance(value, (str, bytes, Message)) else value:
                if isinstance(item, bytes):
                    raise ValueError(f"{item[:40]!r} is not text")
                if isinstance(item, Message):
                    _check_names(item)


def _check_parts(network: onnx.GraphProto) -> None:
    """What would crash shape inference in onnx 1.17, or routing. ONNX's own checker also refuses plugins' nodes."""
    for node in network.node:
        if not node.output:
            raise ValueError(f"a {node.op_type} node has no output")
        if any(step < 1 for attribute in node.attribute if attribute.name == "strides" for step in attribute.ints):
            raise ValueError(f"a {node.op_type} node has a stride under 1")
    for weight in network.initializer:
        if len(weight.dims) > _MAX_AXES:
            raise ValueError(f"'{weight.name}' has {len(weight.dims)} axes")
        numpy_helper.to_array(weight)  # its data must fill its shape


def _widen_weights(network: onnx.GraphProto) -> None:
    """A file may store weights as FP16 behind a Cast, but TensorRT 8 and DLAs want a convolution's as constants."""
    halves = {weight.name: weight for weight in network.initializer if weight.data_type == onnx.TensorProto.FLOAT16}
    readers = Counter(name for node in network.node for name in node.input)
    readers.update(value.name for value in (*network.input, *network.output))
    for index, node in reversed(list(enumerate(network.node))):
        if node.op_type == "Cast" and node.input[0] in halves and readers[node.input[0]] == 1:
            weight = halves[node.input[0]]
            if onnx.helper.get_node_attr_value(node, "to") == onnx.TensorProto.FLOAT:
                weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight).astype("f"), node.output[0]))
                del network.node[index]


def onnx_tensors(graph: onnx.ModelProto) -> list[Tensor]:
    """Inputs and outputs, with the shapes that the file states or implies."""
    try:
        return _tensors(onnx.shape_inference.infer_shapes(graph).graph)
    except (onnx.shape_inference.InferenceError, *_DAMAGE) as error:
        raise ModelError(f"the model's shapes or types are damaged, or contradict each other: {error}") from None


def _tensors(network: onnx.GraphProto) -> list[Tensor]:
    weights = {initializer.name for initializer in network.initializer}
    return [
        Tensor(
            value.name,
            tuple(max(size.dim_value, 0) or -1 for size in value.type.tensor_type.shape.dim),
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type or onnx.TensorProto.FLOAT).name,
            is_input,
        )
        for values, is_input in ((network.input, True), (network.output, False))
        for value in values
        if value.name not in weights
    ]


def _embedded_settings(graph: onnx.ModelProto, path: Path) -> ModelSettings:
    text = {entry.key: entry.value for entry in graph.metadata_props}.get(SETTINGS_METADATA_KEY, "{}")
    origin = f"the '{SETTINGS_METADATA_KEY}' metadata of {path}"
    try:
        settings = ModelSettings.parse(json.loads(text), origin)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{origin} is not JSON: {error}") from None
    if settings.model_fields_set - _EMBEDDABLE or isinstance(settings.labels, Path):
        raise ModelError(f"{origin} may only hold a list of labels and preprocessing and clustering settings")
    if settings.labels is None:
        return settings
    # By id, so that the rules still apply when a user renames the classes.
    classes = {class_id_of(key, settings.labels): rules for key, rules in settings.classes.items()}
    return settings.model_copy(update={"classes": classes})
