"""One camera. `docs/cameras.md` explains each key."""

from __future__ import annotations

import re
from typing import Any, Literal, Optional

from pydantic import ConfigDict, Field, field_validator

from gridsight.core.errors import InputError
from gridsight.settings.analytics import AnalyticsSettings
from gridsight.settings.base import Strict
from gridsight.settings.outputs import OutputSettings
from gridsight.settings.source import Source

DecoderChoice = Literal["auto", "software", "nvdec", "jetson"]


class VideoSettings(Strict):
    """How a source is read."""

    model_config = ConfigDict(hide_input_in_errors=True)

    # Out of the repr, as it may hold a password.
    source: str = Field(repr=False)
    transport: Literal["tcp", "udp"] = "tcp"
    decoder: DecoderChoice = "auto"
    # Seconds without video after which a camera counts as frozen.
    timeout: float = Field(default=7, ge=0.5, le=600)
    # By default, only at public addresses: a camera on a private network has a certificate of its own making.
    verify_tls: Optional[bool] = None

    @field_validator("source")
    @classmethod
    def _well_formed(cls, source: str) -> str:
        try:
            Source.parse(source)
        except InputError as error:
            raise ValueError(str(error)) from None
        return source

    @property
    def origin(self) -> Source:
        return Source.parse(self.source)


class CameraSettings(AnalyticsSettings, VideoSettings):
    id: str
    model: Optional[str] = None
    max_fps: Optional[float] = Field(default=None, ge=0.001)
    loop: bool = False
    outputs: OutputSettings = OutputSettings()

    @field_validator("id", mode="before")
    @classmethod
    def _fits_urls_and_file_names(cls, value: Any) -> str:
        if type(value) not in (str, int) or not re.fullmatch(r"[^\W_][\w.-]{0,63}", str(value)):
            raise ValueError("must be 1 to 64 letters, digits, '.', '_' or '-', and start with a letter or digit")
        return str(value)
