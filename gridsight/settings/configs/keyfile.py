"""The two syntaxes of an nvinfer config, as groups of keys with typed values."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Dict, Mapping, NoReturn, TypeVar

import yaml

from gridsight.core.errors import SettingsError
from gridsight.settings import yaml_file

T = TypeVar("T")
Groups = Dict[str, Dict[str, str]]
_MOST_ENTRIES = 5000


def parse_ini(text: str, path: Path) -> Groups:
    """A GLib key file: no continued lines, no comments after a value, and the last of a repeated key wins.

    configparser takes minutes over a long run of spaces or of wrong lines, and quotes them, a model's key included.
    """
    groups: Groups = {}
    group = None
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        key, equals, value = line.partition("=")
        if not line or line.startswith("#"):
            continue
        if heading := re.match(r"\[(.+)\]", line):
            group = groups.setdefault(heading[1].strip(), {})
        elif key and equals and group is not None:
            group[key.strip()] = value.strip()
        else:
            raise SettingsError(f"{path}: line {number} must be a [group], a key=value below one, or a # comment")
    return _bounded(groups, path)


def parse_yaml(text: str, path: Path) -> Groups:
    document = yaml_file.parse_yaml(text.encode(errors="surrogateescape"), path, yaml.BaseLoader)  # all values are text
    if not isinstance(document, dict):
        raise SettingsError(f"{path} must hold groups such as 'property:', each with its keys indented below it")
    for name, group in document.items():
        if group and not (isinstance(group, dict) and all(isinstance(value, str) for value in group.values())):
            raise SettingsError(f"{path}: '{name}' must be a group of plain values, with lists written as 1;2;3")
    return _bounded({name: group or {} for name, group in document.items()}, path)


def _bounded(groups: Groups, path: Path) -> Groups:
    if sum(1 + len(group) for group in groups.values()) > _MOST_ENTRIES:
        raise SettingsError(f"{path} has over {_MOST_ENTRIES} groups and keys, too many for an nvinfer config")
    return groups


class Group:
    def __init__(self, values: Mapping[str, str], origin: str) -> None:
        self.values, self.origin = values, origin

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise SettingsError(f"{self.origin} {key}={self.text(key)}: {reason}")

    def text(self, key: str) -> str:
        return self.values.get(key, "").strip()

    def texts(self, key: str) -> list[str]:
        return [item.strip() for item in self.text(key).split(";") if item.strip()]

    def numbers(self, key: str) -> list[float]:
        try:
            numbers = [float(item) for item in self.texts(key)]
        except ValueError:
            self.refuse(key, "write numbers with a decimal point, ';' between them, and comments on lines of their own")
        if not all(map(math.isfinite, numbers)):
            self.refuse(key, "numbers must be finite")
        return numbers

    def number(self, key: str, default: float = 0, most: float = math.inf) -> float:
        numbers = self.numbers(key) if key in self.values else [default]
        if len(numbers) != 1 or not 0 <= numbers[0] <= most:
            self.refuse(key, "expected one number " + ("of 0 or more" if most == math.inf else f"from 0 to {most}"))
        return numbers[0]

    def integer(self, key: str, default: int = 0) -> int:
        number = self.number(key, default)
        if number != int(number):
            self.refuse(key, "expected a whole number")
        return int(number)

    def flag(self, key: str) -> bool:
        word = self.text(key).lower()
        return word == "true" if word in ("true", "false") else self.choice(key, {0: False, 1: True})

    def choice(self, key: str, choices: Mapping[int, T], default: int = 0) -> T:
        number = self.integer(key, default)
        if number not in choices:
            self.refuse(key, "gridsight supports " + ", ".join(f"{k} ({v})" for k, v in choices.items()))
        return choices[number]
