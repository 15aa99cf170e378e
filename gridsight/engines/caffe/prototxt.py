"""Reads a network's text, with a schema made of the registered layer types."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import text_format

from gridsight.core.errors import ModelError
from gridsight.core.messages import message_class
from gridsight.engines.caffe.registry import BLOCKS, LAYER_TYPES

SHAPE = {"dim": [int]}
_PHASES = ("TRAIN", "TEST")
_RULE = {"phase": _PHASES, "min_level": int, "max_level": int, "stage": [str], "not_stage": [str]}
_LAYER = {"name": str, "type": str, "bottom": [str], "top": [str], "include": [_RULE], "exclude": [_RULE]}
_OWN_BLOCKS = {"input_param": {"shape": [SHAPE]}, "python_param": {"module": str, "layer": str, "param_str": str}}
_STATE = {"level": int, "stage": [str]}
_MAX_BYTES, _MAX_NAMES = 16 << 20, 2000
# No word of a prototxt is this enum's, so a field of this type cannot be given.
_TRAP = ("NOT_SUPPORTED",)


class CaffeLayer(NamedTuple):
    name: str
    type: str
    bottoms: list[str]
    tops: list[str]
    message: Any


class Prototxt:
    def __init__(self, path: Path) -> None:
        self.path = path
        if path.stat().st_size > _MAX_BYTES:
            raise ModelError(f"{path} is over {_MAX_BYTES >> 20} MB, too large for a prototxt")
        self._text = path.read_text("utf-8-sig", errors="replace")
        # Before 2015, layers were `layers`, and their types enums such as INNER_PRODUCT.
        self._old_types = (
            "NONE",
            *sorted(set(re.findall(r"\btype\s*:\s*([A-Z]\w*)", self._text, re.ASCII)) - {"NONE"}),
        )
        try:
            self._net = net = self._parse(BLOCKS)
        except (text_format.ParseError, ValueError, RecursionError) as error:
            raise ModelError(f"{path} is not a valid prototxt: {str(error)[:300]}") from None
        typed = [(layer, layer.type) for layer in net.layer]
        typed += [(layer, _modern_type(self._old_types[layer.type])) for layer in net.layers]
        if not typed:
            raise ModelError(f"{path} holds no layers; give the network's deploy prototxt")
        self.layers = [
            CaffeLayer(
                layer.name,
                f"Python/{layer.python_param.layer}" if kind == "Python" else kind,
                list(layer.bottom),
                list(layer.top),
                layer,
            )
            for layer, kind in typed
            if self._deployed(layer)
        ]
        """Those of the TEST phase."""

    def inputs(self) -> dict[str, tuple[int, ...]]:
        net = self._net
        shapes = [tuple(shape.dim) for shape in net.input_shape]
        shapes = shapes or [tuple(net.input_dim[start : start + 4]) for start in range(0, len(net.input_dim), 4)]
        groups = [(list(net.input), shapes)]
        for layer in self.layers:
            if layer.type == "Input":
                shapes = [tuple(shape.dim) for shape in layer.message.input_param.shape]
                groups.append((layer.tops, shapes * len(layer.tops) if len(shapes) == 1 else shapes))
        for names, shapes in groups:
            if len(names) != len(shapes) or not all(shape and min(shape) > 0 for shape in shapes):
                raise ModelError(f"{self.path}: each of the inputs {names} needs a shape, but there are {shapes}")
        return {name: shape for names, shapes in groups for name, shape in zip(names, shapes)}

    def refuse_unknown_parameters(self) -> None:
        """A fork's extra parameter, such as pooling's ceil_mode, changes the result and must not be skipped.

        Protobuf skips unknown fields everywhere or nowhere. So every other name in the text becomes a field of the
        known blocks, and one that takes no value.
        """
        names = sorted(set(re.findall(r"\b([A-Za-z]\w*)\s*[:{]", re.sub(r'"[^"\n]*"|#.*', "", self._text), re.ASCII)))
        if len(names) > _MAX_NAMES:
            raise ModelError(f"{self.path} has over {_MAX_NAMES} different field names, too many for a prototxt")
        try:
            self._parse({name: {**dict.fromkeys(names, _TRAP), **BLOCKS[name]} for name in names if name in BLOCKS})
        except text_format.ParseError as error:
            *above, line = self._text.split("\n")[: error.GetLine()]
            name = re.findall(r"\w+", " ".join([*above[-1:], line[: (error.GetColumn() or 1) - 1]]))[-1]
            raise ModelError(f"{self.path}, line {error.GetLine()}: the parameter '{name}' is not supported") from None

    def _parse(self, blocks: dict[str, dict[str, Any]]) -> Any:
        layer = {**_LAYER, **blocks, **_OWN_BLOCKS}
        net = {"input": [str], "input_shape": [SHAPE], "input_dim": [int], "state": _STATE}
        schema = message_class({**net, "layer": [layer], "layers": [{**layer, "type": self._old_types}]})
        return text_format.Parse(self._text, schema(), allow_unknown_field=True)

    def _deployed(self, layer: Any) -> bool:
        level, stages = self._net.state.level, set(self._net.state.stage)

        def met(rule: Any) -> bool:
            return (
                (not rule.HasField("phase") or _PHASES[rule.phase] == "TEST")
                and (not rule.HasField("min_level") or rule.min_level <= level)
                and (not rule.HasField("max_level") or rule.max_level >= level)
                and stages.issuperset(rule.stage)
                and stages.isdisjoint(rule.not_stage)
            )

        return any(map(met, layer.include)) if layer.include else not any(map(met, layer.exclude))


def _modern_type(old: str) -> str:
    bare = old.replace("_", "").lower()
    return next((name for name in LAYER_TYPES if name.lower() == bare), old.title().replace("_", ""))
