"""Where one camera's annotated H.264 goes. `docs/outputs.md` explains each key."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, Optional

from pydantic import Field, field_validator

from gridsight.core.errors import InputError
from gridsight.settings.base import Strict
from gridsight.settings.source import Source

EncoderChoice = Literal["auto", "software"]


class RecordSettings(Strict):
    directory: Path
    segment_seconds: float = Field(default=60, ge=1)
    # Of one camera's segments together.
    max_mb: float = Field(default=1000, ge=1)


class OutputSettings(Strict):
    """These name files and addresses that the service writes to, so they are the operator's, never an API client's."""

    # Out of the repr, as it may hold a password.
    publish: Optional[str] = Field(default=None, repr=False)
    record: Optional[RecordSettings] = None
    encoder: EncoderChoice = "auto"
    # By default it follows the picture's size.
    bitrate_kbps: Optional[int] = Field(default=None, ge=50, le=200_000)
    max_side: Optional[int] = Field(default=None, ge=64)

    @field_validator("publish")
    @classmethod
    def _rtsp_only(cls, url: str | None) -> str | None:
        try:
            if url is not None and Source.parse(url).kind != "rtsp":
                raise ValueError("must be an RTSP URL, such as rtsp://localhost:8554/door")
        except InputError as error:
            raise ValueError(str(error)) from None
        return url
