"""The file of cameras and regions that came through the API. It holds passwords, so only its owner may read it."""

from __future__ import annotations

import json
import logging
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Dict, Iterator, List, NamedTuple

from filelock import FileLock
from pydantic import Field

from gridsight.core.errors import SettingsError
from gridsight.core.files import damaged_path, make_folder, write_atomically
from gridsight.settings.analytics import Regions
from gridsight.settings.base import Strict
from gridsight.settings.camera import CameraSettings

log = logging.getLogger(__name__)

VERSION = 1
_LOCK_SECONDS = 10
_UNREADABLE = OSError, ValueError, RecursionError


class Stored(Strict):
    shard: int = Field(default=1, ge=1)
    """The shard that it was added to."""
    camera: CameraSettings


class Redrawn(Strict):
    """The zones and lines of a camera of the settings file."""

    regions: Regions
    replaces: Regions
    """What that file said then. If it says something else, it was edited since, and wins."""


class _File(Strict):
    version: int
    cameras: List[Stored]
    redrawn: Dict[str, Redrawn] = {}


class Content(NamedTuple):
    """By camera id."""

    cameras: dict[str, Stored]
    redrawn: dict[str, Redrawn]


class CameraStore:
    """The processes of a sharded service share one. A spare copy stands in for a file that was damaged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._spare = path.with_name(f"{path.name}.spare")

    def read(self) -> Content:
        return self._read()[0]

    @contextmanager
    def editing(self) -> Iterator[Content]:
        """Written back when the block ends without an error."""
        try:
            make_folder(self.path.parent)
            with FileLock(self.path.with_suffix(".lock"), timeout=_LOCK_SECONDS, mode=0o600):
                content, damaged = self._read()
                yield content
                file = _File(version=VERSION, cameras=list(content.cameras.values()), redrawn=content.redrawn)
                text = file.model_dump_json(exclude_unset=True, indent=2).encode()
                if damaged is not None:
                    write_atomically(damaged_path(self.path), damaged)
                for path in (self._spare, self.path):
                    write_atomically(path, text)
        except OSError as error:
            raise SettingsError(
                f"{self.path} cannot be written ({error.strerror or error}); free space, or set GRIDSIGHT_STATE_DIR"
            ) from None

    def _read(self) -> tuple[Content, bytes | None]:
        """Also the file's bytes, if they are damaged."""
        text = damaged = None
        try:
            text = self.path.read_bytes()
            values = json.loads(text)
        except FileNotFoundError:
            return Content({}, {}), None
        except _UNREADABLE as error:
            values, damaged = self._stand_in(text, error), text
        if not isinstance(values, dict) or values.get("version") != VERSION:
            raise SettingsError(f"{self.path} is not a camera list of version {VERSION}; upgrade, or move it away")
        file = _File.parse(values, str(self.path))
        return Content({stored.camera.id: stored for stored in file.cameras}, file.redrawn), damaged

    def _stand_in(self, text: bytes | None, error: Exception) -> Any:
        """Without a spare, only a file that holds nothing which a person could repair is passed over."""
        if text is not None:
            with suppress(*_UNREADABLE):
                values = json.loads(self._spare.read_bytes())
                log.error("%s is damaged (%s); using %s", self.path, error, self._spare.name)
                return values
            if not text.strip(b"\0\xff \r\n"):
                log.error("%s is blank, so the cameras that were added through the API are gone", self.path)
                return {"version": VERSION, "cameras": []}
        raise SettingsError(f"{self.path} cannot be read ({error}); repair it or move it away") from None
