"""Cascades from a list of models, as deepstream-app makes them from its primary and secondary detectors."""

from __future__ import annotations

from typing import Sequence

from gridsight.core.errors import SettingsError
from gridsight.settings.configs import read_model_config
from gridsight.settings.model import ModelSettings


def with_cascades(models: Sequence[ModelSettings]) -> list[ModelSettings]:
    """A model that looks into crops becomes the `cascade` of the one before it."""
    result = list(models[:1])
    for number, model in enumerate(models[1:], 1):
        if not _looks_into_crops(model):
            result.append(model)
        elif result[-1].cascade:
            raise SettingsError(f"models.{number} looks into crops, but the model before it has a cascade already")
        else:
            result[-1] = ModelSettings.parse({**result[-1].given(), "cascade": model.given()}, f"models.{number}")
    return result


def _looks_into_crops(model: ModelSettings) -> bool:
    if "crops" in model.model_fields_set or model.config is None:
        return model.crops is not None
    return read_model_config(model.config).crops is not None
