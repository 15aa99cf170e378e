"""All the cameras of a process."""

from __future__ import annotations

import logging
import re
import threading
import time
from collections import Counter
from typing import Any, Callable, NamedTuple, Sequence

from gridsight.analytics.observer import Observer
from gridsight.core.errors import BusyError, GridsightError, InputError, SettingsError, TooLargeError
from gridsight.core.files import state_dir
from gridsight.media.video.feed import STOP_SECONDS
from gridsight.media.video.guard import check_source
from gridsight.pipeline.camera import Camera
from gridsight.pipeline.camera_store import CameraStore, Redrawn, Stored
from gridsight.pipeline.detector import Detector
from gridsight.settings.analytics import Regions
from gridsight.settings.camera import CameraSettings

log = logging.getLogger(__name__)

MAX_CAMERAS = 256
_WATCH_SECONDS = 0.1


class CameraExistsError(InputError):
    """The id is taken."""


class Shard(NamedTuple):
    """One of `total` processes that split the cameras; `number` counts from 1."""

    number: int = 1
    total: int = 1

    @classmethod
    def parse(cls, text: str) -> Shard:
        match = re.fullmatch(r"(\d{1,4})/(\d{1,4})", text.strip())
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise SettingsError(f"a shard is k/N with k from 1 to N, such as 1/2, not '{text}'")
        return cls(int(match[1]), int(match[2]))

    def owns(self, number: int) -> bool:
        return (number - 1) % self.total == self.number - 1

    def share(self, cameras: Sequence[CameraSettings]) -> list[CameraSettings]:
        """Dealt out in the order of their ids, so that the processes need not list them alike."""
        mine = sorted(camera.id for camera in cameras)[self.number - 1 :: self.total]
        return [camera for camera in cameras if camera.id in mine]


_ONLY_SHARD = Shard()


class Supervisor:
    """Holds the `configured` cameras, which are trusted, and those added through the API, which are guarded and stored.

    `detector_for` takes a camera's `model`, and raises a `GridsightError` if there is no such model.
    """

    def __init__(
        self,
        detector_for: Callable[[str | None], Detector],
        configured: Sequence[CameraSettings] = (),
        shard: Shard = _ONLY_SHARD,
    ) -> None:
        self._detector_for, self._shard = detector_for, shard
        self._configured = Counter(settings.id for settings in configured)
        for id, count in self._configured.items():
            if count > 1:
                raise SettingsError(f"{count} cameras have the id '{id}'")
        self._store = CameraStore(state_dir() / "cameras.json")
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._join_by = float("inf")
        self._watcher = threading.Thread(target=self._watch, name="camera-watcher", daemon=True)
        self._on_camera: list[Callable[[Camera], None]] = []
        self._file_regions = {settings.id: settings.regions for settings in configured}
        self._cameras = {each.id: Camera(each, detector_for(each.model)) for each in shard.share(configured)}
        self._stored: set[str] = set()
        content = self._store.read()
        for id, redrawn in content.redrawn.items():
            if id in self._cameras and redrawn.replaces == self._file_regions[id]:
                try:
                    self._cameras[id].set_regions(redrawn.regions)
                except SettingsError as error:
                    log.error("the stored zones and lines of camera %s are kept but not used: %s", id, error)
        for id, stored in content.cameras.items():
            if shard.owns(stored.shard):
                self._stored.add(id)
                try:
                    self._cameras[id] = self._guarded_camera(stored.camera)
                except GridsightError as error:
                    log.error("the stored camera %s is kept but not started: %s", id, error)

    def start(self) -> None:
        """Starts the configured and stored cameras. Subscribers that must see every result come before this."""
        for camera in self.list():
            camera.start()
        self._watcher.start()

    def on_camera(self, callback: Callable[[Camera], None]) -> None:
        """`callback` gets each present camera now, and each added one before it starts."""
        with self._lock:
            self._on_camera.append(callback)
            for camera in self.list():
                callback(camera)

    def add(self, values: Any) -> Camera:
        """Checks, stores and starts a camera from an API client's JSON. It waits for the disk, not for the camera."""
        try:
            settings = CameraSettings.parse(values, "camera")
        except SettingsError as error:
            raise InputError(str(error)) from None
        with self._lock:
            if self._closed.is_set():
                raise BusyError("the service is shutting down")
            camera = self._guarded_camera(settings)
            if len(self._cameras) >= MAX_CAMERAS:
                raise TooLargeError(f"there are {MAX_CAMERAS} cameras already; remove one, or start another shard")
            with self._store.editing() as stored:
                if settings.id in stored.cameras:
                    raise _taken(settings.id)
                stored.cameras[settings.id] = Stored(shard=self._shard.number, camera=settings)
            self._stored.add(camera.id)
            self._cameras[camera.id] = camera
            for callback in self._on_camera:
                callback(camera)
            camera.start()
        return camera

    def set_regions(self, id: str, values: Any) -> Camera | None:
        """Checks, stores and applies a camera's zones and lines from an API client's JSON. It waits for the disk."""
        with self._lock:
            camera = self._cameras.get(id)
            if camera is None:
                return None
            try:
                regions = Regions.parse(values, "regions")
                settings = camera.settings.with_regions(regions)
                Observer(settings, camera.detector.model.labels)  # checks their classes
            except SettingsError as error:
                raise InputError(str(error)) from None
            with self._store.editing() as stored:
                if id in self._configured:
                    stored.redrawn[id] = Redrawn(regions=regions, replaces=self._file_regions[id])
                else:
                    stored.cameras[id] = Stored(shard=self._shard.number, camera=settings)
            camera.set_regions(regions)
        return camera

    def remove(self, id: str) -> bool:
        """Whether there was such a camera. A configured one is back after a restart."""
        with self._lock:
            was_stored = id in self._stored
            if was_stored:
                with self._store.editing() as stored:
                    stored.cameras.pop(id, None)
                self._stored.remove(id)
            camera = self._cameras.pop(id, None)
        if camera:
            camera.close()
        return was_stored or camera is not None

    def get(self, id: str) -> Camera | None:
        return self._cameras.get(id)

    def list(self) -> Sequence[Camera]:
        return tuple(self._cameras.values())

    def stop(self) -> None:
        """Lets the cameras begin to end, which `close` waits for. They can still be listed and changed."""
        self._join_by = min(self._join_by, time.monotonic() + STOP_SECONDS)
        for camera in self.list():
            camera.stop()

    def close(self) -> None:
        """Call it before closing the detectors."""
        with self._lock:
            self._closed.set()
            self.stop()
            cameras, self._cameras = self.list(), {}
        for camera in cameras:
            camera.close(self._join_by)
        if self._watcher.is_alive():
            self._watcher.join(STOP_SECONDS)

    def __enter__(self) -> Supervisor:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _watch(self) -> None:
        while not self._closed.wait(_WATCH_SECONDS):
            for camera in self.list():
                camera.watch()

    def _guarded_camera(self, settings: CameraSettings) -> Camera:
        if settings.id in self._configured:
            raise _taken(settings.id)
        if "outputs" in settings.model_fields_set:
            raise InputError("outputs write to files and other hosts, so only the settings file may name them")
        check_source(settings)
        return Camera(settings, self._detector_for(settings.model), guarded=True)


def _taken(id: str) -> CameraExistsError:
    return CameraExistsError(f"there is a camera '{id}' already; remove it, or choose another id")
