"""The file of cameras that were added through the API. It holds their passwords, so only its owner may read it."""

from __future__ import annotations

import json
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, List

from filelock import FileLock
from pydantic import Field

from gridsight.core.errors import SettingsError
from gridsight.core.files import write_atomically
from gridsight.settings.base import Strict
from gridsight.settings.camera import CameraSettings

VERSION = 1
_LOCK_SECONDS = 10


class Stored(Strict):
    shard: int = Field(default=1, ge=1)
    """The shard that it was added to."""
    camera: CameraSettings


class _Content(Strict):
    version: int
    cameras: List[Stored]


class CameraStore:
    """The processes of a sharded service share one."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> dict[str, Stored]:
        try:
            values = json.loads(self.path.read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise SettingsError(f"{self.path} cannot be read ({error}); repair it or move it away") from None
        if not isinstance(values, dict) or values.get("version") != VERSION:
            raise SettingsError(f"{self.path} is not a camera list of version {VERSION}; upgrade, or move it away")
        return {stored.camera.id: stored for stored in _Content.parse(values, str(self.path)).cameras}

    @contextmanager
    def editing(self) -> Iterator[dict[str, Stored]]:
        """The cameras by id, written back when the block ends without an error."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock"), timeout=_LOCK_SECONDS, mode=0o600):
                cameras = self.read()
                yield cameras
                records = [stored.model_dump(mode="json", exclude_unset=True) for stored in cameras.values()]
                write_atomically(self.path, json.dumps({"version": VERSION, "cameras": records}, indent=2).encode())
        except OSError as error:
            raise SettingsError(
                f"{self.path} cannot be written ({error.strerror or error}); free space, or set GRIDSIGHT_STATE_DIR"
            ) from None
