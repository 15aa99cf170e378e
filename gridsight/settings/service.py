"""The settings file's keys. `config/gridsight.yaml` explains each."""

from __future__ import annotations

import json
from typing import Dict, List, Literal, Optional

from pydantic import Field, SecretStr, field_validator

from gridsight.settings.base import Strict
from gridsight.settings.camera import CameraSettings
from gridsight.settings.events import EventSettings
from gridsight.settings.model import ModelSettings

_SWITCH_WORDS = ("true", "false", "on", "off", "yes", "no", "none")


class ServiceSettings(Strict):
    version: Literal[1] = 1
    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=8000, ge=0, le=65535)
    auth: Literal["auto", "key", "none"] = "auto"
    api_key: Optional[SecretStr] = None
    allowed_hosts: List[str] = []
    max_body_mb: int = Field(default=64, ge=1)
    max_queued_mb: int = Field(default=512, ge=1)
    upload_timeout: float = Field(default=10, gt=0)
    hang_timeout: float = Field(default=60, gt=0, le=86_400)
    access_log: bool = False
    # Frigate drops all that follows a label it does not know; these are NVIDIA's that its default map lacks.
    deepstack_labels: Dict[str, Optional[str]] = dict.fromkeys(["bag", "face", "road_sign", "roadsign"])
    models: List[ModelSettings] = Field(default=[ModelSettings()], min_length=1)
    cameras: List[CameraSettings] = []
    edit_cameras: bool = True
    shard: str = "1/1"
    events: Optional[EventSettings] = None

    @field_validator("events", mode="before")
    @classmethod
    def _from_a_variable(cls, value: object) -> object:
        try:
            return json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            raise ValueError(f"must be a map, or JSON such as {{}} ({error})") from None

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _split_hosts(cls, value: object) -> object:
        return [host.strip() for host in value.split(",")] if isinstance(value, str) else value

    @field_validator("api_key", mode="before")
    @classmethod
    def _digits_as_text(cls, key: object) -> object:
        return str(key) if type(key) is int else key

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key is None:
            return None
        text = key.get_secret_value().strip()
        if not (text and text.isascii() and text.isprintable()):
            raise ValueError("the key must be printable ASCII, and not empty")
        if text.lower() in _SWITCH_WORDS:
            raise ValueError("this is the key itself; to turn it on or off, set auth to key or none")
        return SecretStr(text)
