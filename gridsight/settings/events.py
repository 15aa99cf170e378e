"""How long events are kept, and who gets them. `docs/events.md` explains each key."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Dict, List, Literal, Optional

from pydantic import ConfigDict, Field, SecretStr, field_validator, model_validator
from typing_extensions import Self

from gridsight.core.errors import InputError
from gridsight.settings.base import Strict
from gridsight.settings.source import Source

Kind = Literal["track_began", "track_ended", "zone_entered", "zone_left", "line_crossed", "camera_lost", "camera_back"]

_MQTT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_OWN_HEADERS = {"content-length", "content-type", "transfer-encoding", "idempotency-key"}


class ReceiverSettings(Strict):
    model_config = ConfigDict(hide_input_in_errors=True, coerce_numbers_to_str=True)

    name: str = Field(pattern=r"^[\w.-]{1,64}$")
    # Any part may be the secret: many services put theirs in the path.
    url: SecretStr
    kinds: List[Kind] = []
    cameras: List[str] = []
    attach_snapshot: bool = False
    timeout: float = Field(default=10, ge=0.1, le=600)
    verify_tls: bool = True
    headers: Dict[str, SecretStr] = {}
    topic: str = Field(default="gridsight", max_length=256)
    mqtt_version: Literal["5", "3.1.1"] = "5"

    @property
    def is_mqtt(self) -> bool:
        return self._scheme in _MQTT_PORTS

    @property
    def is_tls(self) -> bool:
        return self._scheme.endswith("s")

    @property
    def _scheme(self) -> str:
        return self.url.get_secret_value().strip().partition("://")[0].lower()

    @property
    def address(self) -> Source:
        """For connecting only."""
        url = self.url.get_secret_value().strip()
        if not self.is_mqtt:
            return Source.parse(url)
        address = Source.parse(f"http://{url.partition('://')[2]}")
        return address if re.search(r":\d+/?$", url) else replace(address, port=_MQTT_PORTS[self._scheme])

    @field_validator("mqtt_version", mode="before")
    @classmethod
    def _as_text(cls, version: object) -> str:
        return str(version)

    @field_validator("topic")
    @classmethod
    def _can_be_published_to(cls, topic: str) -> str:
        if not topic.isprintable() or not re.fullmatch(r"[^$+#][^+#]*", topic.rstrip("/")):
            raise ValueError("must be one line of text with no + or #, and not start with $")
        return topic.rstrip("/")

    # Before pydantic's check, whose errors name the key: a missing space makes the value part of it.
    @field_validator("headers", mode="before")
    @classmethod
    def _fit_a_request(cls, headers: object) -> object:
        for name, value in headers.items() if isinstance(headers, dict) else ():
            if not re.fullmatch(r"[\w-]+", str(name), re.ASCII) or not re.fullmatch(r"[ -~]*", str(value)):
                raise ValueError("a name is letters, digits and '-', and a value is one line of ASCII")
            if str(name).lower() in _OWN_HEADERS:
                raise ValueError(f"gridsight sets {name} itself")
        return headers

    @model_validator(mode="after")
    def _suits_its_protocol(self) -> Self:
        if self._scheme not in (*_MQTT_PORTS, "http", "https") or "://" not in self.url.get_secret_value():
            raise ValueError("url must start with mqtt://, mqtts://, http:// or https://")
        try:
            address = self.address
        except InputError:
            form = f"{self._scheme}://user:password@host:port"
            raise ValueError(f"url must be one line like {form}, with any other @ written as %40") from None
        if self.is_mqtt and address.path.strip("/"):
            raise ValueError("an MQTT url has no path; use the key 'topic'")
        for key in self.model_fields_set & ({"headers"} if self.is_mqtt else {"topic", "mqtt_version"}):
            raise ValueError(f"'{key}' is not for {'MQTT' if self.is_mqtt else 'a webhook'}")
        return self


class EventSettings(Strict):
    max_days: float = Field(default=30, gt=0)
    max_mb: float = Field(default=500, ge=1, le=1 << 30)
    # The longest side, in pixels. None: no snapshots.
    snapshot_size: Optional[int] = Field(default=640, ge=64, le=4096)
    receivers: List[ReceiverSettings] = Field(default=[], max_length=32)

    @field_validator("receivers")
    @classmethod
    def _one_cursor_each(cls, receivers: list[ReceiverSettings]) -> list[ReceiverSettings]:
        if len({receiver.name for receiver in receivers}) < len(receivers):
            raise ValueError("each needs a name of its own")
        return receivers
