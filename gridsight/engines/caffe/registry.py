"""The layer types that the importer knows."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence, TypeVar, Union

from gridsight.engines.caffe.graph import Blob

Convert = Callable[..., Union[Blob, Sequence[Blob]]]
"""Called with the graph, the layer's parameters and its bottoms. Returns its top, or tops."""
_Convert = TypeVar("_Convert", bound=Convert)


class LayerType(NamedTuple):
    convert: Convert
    block: str | None
    """The name of its parameters in a prototxt, such as tile_param."""


LAYER_TYPES: dict[str, LayerType] = {}
BLOCKS: dict[str, dict[str, Any]] = {}

FILLER: dict[str, Any] = {}
"""A message whose content is skipped."""
ENGINE = ("DEFAULT", "CAFFE", "CUDNN")


def layer_type(name: str, **block: Mapping[str, Any]) -> Callable[[_Convert], _Convert]:
    """Register, or replace, the converter of a `type`. That of a Python layer is `Python/ItsClass`.

    The keyword names the layer's parameter block, and gives each field's default or type. A dict is a message, a
    list repeats its item, and a tuple is an enum, whose value is then the position of the word.
    """
    if len(block) > 1:
        raise ValueError("a layer type has one block of parameters")

    def register(convert: _Convert) -> _Convert:
        for key, fields in block.items():
            BLOCKS[key] = {**BLOCKS.get(key, {}), **fields}
        LAYER_TYPES[name] = LayerType(convert, next(iter(block), None))
        return convert

    return register
