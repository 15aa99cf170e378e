"""DeepStream's and TAO's files, read into gridsight's own settings."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Callable

from gridsight.core.errors import SettingsError
from gridsight.settings.configs import keyfile, nvinfer, tao
from gridsight.settings.model import ModelSettings

_MAX_BYTES = 1 << 20
Reader = Callable[[str, Path], ModelSettings]

# All of these are commonly named .txt, so only the content tells them apart.
_READERS: dict[str, Reader] = {
    r"\[ *property *\]": lambda text, path: nvinfer.read(keyfile.parse_ini(text, path), path),
    r"[\"']?property[\"']? *:": lambda text, path: nvinfer.read(keyfile.parse_yaml(text, path), path),
    r"(inferencer|bbox_handler)_config\b": tao.read_inference_spec,
    r"classwise_clustering_config\b": tao.read_clustering_spec,
    r"postprocessing_config\b": tao.read_training_spec,
    r"\[?primary-gie[\]:]": nvinfer.refuse_application_config,
}


def read_model_config(path: Path) -> ModelSettings:
    """What an nvinfer config or a TAO spec says. The files that it names need not exist."""
    try:
        text = _read(path)
    except OSError as error:
        raise SettingsError(f"cannot read the model config {path}: {error.strerror}") from None
    reader = _reader(text)
    if reader is None:
        raise SettingsError(
            f"{path} is not an nvinfer config (with a [property] group) or a TAO DetectNet_v2 spec, "
            "as UTF-8 text under 1 MB; gridsight's own settings file goes with --config"
        )
    return reader(text, path)


def is_model_config(path: Path) -> bool:
    try:
        return path.is_file() and _reader(_read(path)) is not None
    except OSError:
        return False


def refuse_model_config(path: Path) -> None:
    """For where a model or a settings file is wanted: nvinfer's users call this file "the config"."""
    if is_model_config(path):
        raise SettingsError(
            f"{path} is an nvinfer config or a TAO spec; pass it as --model-config, or as a model's key 'config'"
        )


def _read(path: Path) -> str:
    # NVIDIA's parsers never decode comments, so working files have them in any encoding.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        text = file.read(_MAX_BYTES + 1)
    return text if len(text) <= _MAX_BYTES and "\0" not in text else ""


def _reader(text: str) -> Reader | None:
    return next((read for start, read in _READERS.items() if re.search(rf"(?im)^[ \t]*{start}", text)), None)
