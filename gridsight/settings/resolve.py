"""From what the user named to the files and settings of a model."""

from __future__ import annotations

from gridsight.core.errors import SettingsError
from gridsight.settings.model import ModelSettings


def resolve(settings: ModelSettings) -> ModelSettings:
    """Settings whose `model` is the path of a local file."""
    if settings.model is None:
        raise SettingsError("no model is named; pass --model FILE")
    return settings
