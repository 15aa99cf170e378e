"""YAML, read within bounds, and with errors that quote no value: any might be a password."""

from __future__ import annotations

import io
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import yaml

from gridsight.core.errors import SettingsError

MOST_BYTES = 1 << 20
# Aliases may repeat so much: each character counts once, and each value as this many more.
_MOST_WRITTEN_OUT, _COST_OF_A_VALUE = 8 << 20, 32
_TAG = "tag:yaml.org,2002:"
_NAME_IN_AN_ERROR = re.compile(r"\b(alias|anchor|tag|handle) ['\"]\S+")
_NO_TEXT = re.compile("[\0\ud800-\udfff]")


def _refuse(node: yaml.Node, problem: str) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


class SettingsLoader(yaml.SafeLoader):
    """Values stay text, for each setting to read as its own type. YAML would make 8 of `010`, and false of `no`."""

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML lets the last of two equal keys win silently. Later, merged keys would look like repeated ones."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    _refuse(key, f"the key '{key.value}' is repeated")
                seen.add(key.value)
        return node


_IMPLIED = {"null": "~|null|Null|NULL|", "merge": "<<", "int": "0|-?[1-9][0-9]{0,17}"}
for _kind, _pattern in _IMPLIED.items():
    SettingsLoader.add_implicit_resolver(_TAG + _kind, re.compile(f"(?:{_pattern})$"), None)


def parse_yaml(content: bytes, path: Path, kind: type[yaml.SafeLoader | yaml.BaseLoader]) -> Any:
    if len(content) > MOST_BYTES:
        raise SettingsError(f"{path} is over the limit of {MOST_BYTES >> 20} MiB")
    # From a stream, PyYAML's messages give the line's number but not its text.
    stream = io.BytesIO(content)
    stream.name = path.name
    try:
        loader = kind(stream)
        document = loader.get_single_node()
        if document is None:
            return None
        if _written_out(document) > _MOST_WRITTEN_OUT:
            raise SettingsError(f"{path} has too many values, once its aliases are written out")
        return loader.construct_document(document)
    except RecursionError:
        raise SettingsError(f"{path} is nested too deeply, or an alias is part of itself") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        problem, named = _NAME_IN_AN_ERROR.subn(r"\1", " ".join(str(error).split()))
        hint = "; put quotes round a value that starts with *, & or !" if named else ""
        raise SettingsError(f"{path} is not valid YAML: {problem}{hint}") from None


def _written_out(document: yaml.Node) -> int:
    @lru_cache(maxsize=None)
    def size(node: yaml.Node) -> int:
        _check(node)
        if isinstance(node, yaml.ScalarNode):
            return _COST_OF_A_VALUE + len(node.value)
        inner = (each for pair in node.value for each in pair) if isinstance(node, yaml.MappingNode) else node.value
        return _COST_OF_A_VALUE + sum(map(size, inner))

    return size(document)


def _check(node: yaml.Node) -> None:
    kind, is_scalar = node.tag.replace(_TAG, ""), isinstance(node, yaml.ScalarNode)
    if kind not in ("map", "seq", "str") and not (
        is_scalar and kind in _IMPLIED and re.fullmatch(_IMPLIED[kind], node.value)
    ):
        _refuse(node, "put quotes round a value that starts with !, as tags are not supported,")
    if is_scalar and _NO_TEXT.search(node.value):
        _refuse(node, "an escape stands for no character; write backslashes within single quotes,")
