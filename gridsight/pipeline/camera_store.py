"""The file of cameras and regions that came through the API. It holds passwords, so only its owner may read it."""

from __future__ import annotations

import json
from contextlib import contextmanager
from pathlib import Path
from typing import Dict, Iterator, List, NamedTuple

from filelock import FileLock
from pydantic import Field

from gridsight.core.errors import SettingsError
from gridsight.core.files import write_atomically
from gridsight.settings.analytics import Regions
from gridsight.settings.base import Strict
from gridsight.settings.camera import CameraSettings

VERSION = 1
_LOCK_SECONDS = 10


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
    """The processes of a sharded service share one."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> Content:
        try:
            values = json.loads(self.path.read_bytes())
        except FileNotFoundError:
            return Content({}, {})
        except (OSError, ValueError) as error:
            raise SettingsError(f"{self.path} cannot be read ({error}); repair it or move it away") from None
        if not isinstance(values, dict) or values.get("version") != VERSION:
            raise SettingsError(f"{self.path} is not a camera list of version {VERSION}; upgrade, or move it away")
        file = _File.parse(values, str(self.path))
        return Content({stored.camera.id: stored for stored in file.cameras}, file.redrawn)

    @contextmanager
    def editing(self) -> Iterator[Content]:
        """Written back when the block ends without an error."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock"), timeout=_LOCK_SECONDS, mode=0o600):
                content = self.read()
                yield content
                file = _File(version=VERSION, cameras=list(content.cameras.values()), redrawn=content.redrawn)
                write_atomically(self.path, file.model_dump_json(exclude_unset=True, indent=2).encode())
        except OSError as error:
            raise SettingsError(
                f"{self.path} cannot be written ({error.strerror or error}); free space, or set GRIDSIGHT_STATE_DIR"
            ) from None
