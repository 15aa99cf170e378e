"""Flags over `GRIDSIGHT_*` variables over the settings file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from gridsight.core.errors import SettingsError
from gridsight.settings.camera import CameraSettings
from gridsight.settings.cascade import with_cascades
from gridsight.settings.configs import refuse_model_config
from gridsight.settings.model import ModelSettings
from gridsight.settings.paths import anchored, is_file
from gridsight.settings.service import ServiceSettings
from gridsight.settings.yaml_file import MOST_BYTES, SettingsLoader, parse_yaml

_ONLY_IN_THE_FILE = {"version", "deepstack_labels", "models", "cameras"}
_OF_ONE_MODEL = {"model", "config", "prototxt", "labels", "calibration"}


def load_settings(path: Path | None = None, model_flags: ModelSettings | None = None) -> ServiceSettings:
    """`model_flags` applies to every model of the file."""
    try:
        settings = _read_file(path) if path else ServiceSettings()
    except SettingsError:
        if path:
            refuse_model_config(path)
        raise
    for key in ServiceSettings.model_fields.keys() - _ONLY_IN_THE_FILE:
        variable = f"GRIDSIGHT_{key.upper()}"
        settings = override(settings, variable, **{key: os.environ.get(variable) or None})
    return settings.model_copy(update={"models": _apply(model_flags or ModelSettings(), settings.models)})


def override(settings: ServiceSettings, origin: str, **values: Any) -> ServiceSettings:
    """With those of `values` that are not None."""
    checked = ServiceSettings.parse({key: value for key, value in values.items() if value is not None}, origin)
    return settings.model_copy(update={key: getattr(checked, key) for key in checked.model_fields_set})


def _apply(flags: ModelSettings, models: list[ModelSettings]) -> list[ModelSettings]:
    named = [model for model in models if flags.model and model.name == flags.model]
    if named:
        models, flags = named, ModelSettings.parse(flags.model_dump(exclude_unset=True, exclude={"model"}))
    ambiguous = sorted(_OF_ONE_MODEL & flags.model_fields_set)
    if ambiguous and len(models) > 1:
        raise SettingsError(
            f"the settings file has {len(models)} models, so the option for '{ambiguous[0]}' is ambiguous; "
            "give one of them a name there and pass that as --model"
        )
    return [flags.over(model) for model in models]


def _read_file(path: Path) -> ServiceSettings:
    try:
        with path.open("rb") as file:
            values = parse_yaml(file.read(MOST_BYTES + 1), path, SettingsLoader)
    except OSError as error:
        raise SettingsError(f"cannot read the settings file {path}: {error.strerror}") from None
    for key in values if isinstance(values, dict) else ():
        if key in ModelSettings.model_fields:
            raise SettingsError(f"{path}: '{key}' is a model's key; put it in an entry of the list 'models'")
    settings = ServiceSettings.parse({} if values is None else values, str(path))
    folder = path.absolute().parent
    models = with_cascades([_anchored_model(model, folder) for model in settings.models])
    cameras = [_anchored_camera(camera, folder) for camera in settings.cameras]
    return settings.model_copy(update={"models": models, "cameras": cameras})


def _anchored_camera(camera: CameraSettings, folder: Path) -> CameraSettings:
    paths: dict[str, Any] = {}
    if camera.origin.kind == "file":
        paths["source"] = str(anchored(folder, camera.origin.path))
    if record := camera.outputs.record:
        record = record.model_copy(update={"directory": anchored(folder, record.directory)})
        paths["outputs"] = camera.outputs.model_copy(update={"record": record})
    return camera.model_copy(update=paths)


def _anchored_model(model: ModelSettings, folder: Path) -> ModelSettings:
    """With its paths taken from `folder`."""
    paths: dict[str, Any] = {key: anchored(folder, value) for key, value in model if isinstance(value, Path)}
    if model.plugins:
        paths["plugins"] = [anchored(folder, plugin) for plugin in model.plugins]
    # A bare word, such as peoplenet, is a model's name.
    if model.model and ("/" in model.model or "." in model.model or is_file(folder / model.model)):
        paths["model"] = str(anchored(folder, model.model))
    if model.cascade:
        paths["cascade"] = _anchored_model(model.cascade, folder)
    return model.model_copy(update=paths)
