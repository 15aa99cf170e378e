"""What the routes share: the models, the cameras, the budget, the worker threads and the metrics."""

from __future__ import annotations

import asyncio
import logging
import threading
from contextlib import ExitStack
from typing import Any, Callable, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request

from gridsight.core import heap
from gridsight.core.errors import BusyError, InputError, SettingsError
from gridsight.core.threads import full_pool
from gridsight.engines.cpu import usable_cores
from gridsight.gpu.device import open_gpu
from gridsight.pipeline.broadcast import Broadcast
from gridsight.pipeline.camera import Camera
from gridsight.pipeline.camera_supervisor import Shard, Supervisor
from gridsight.pipeline.detector import Detector
from gridsight.pipeline.events.journal import Journal, database_path
from gridsight.pipeline.snapshots import Snapshots
from gridsight.service.access import Access
from gridsight.service.budget import Budget
from gridsight.service.camera_metrics import CameraMetrics
from gridsight.service.connection import most_connections
from gridsight.service.event_metrics import EventMetrics
from gridsight.service.metrics import Metrics
from gridsight.settings.service import ServiceSettings

log = logging.getLogger(__name__)
T = TypeVar("T")


class Service:
    def __init__(self, settings: ServiceSettings, access: Access) -> None:
        self.settings, self.access = settings, access
        self.max_body = settings.max_body_mb << 20
        self.budget = Budget(settings.max_queued_mb << 20, most_connections() // 2)
        self.budget_before_key = Budget(self.budget.limit // 8, self.budget.most_shares // 8)
        """For forms that carry their key inside: strangers must not crowd out those who have shown theirs."""
        self.stopping = threading.Event()
        """Set at the first signal. A reply that streams must end when it sees this."""
        self.fault: str | None = None
        """What the watchdog found. The process then ends."""
        self.resources = ExitStack()
        """Closed, last first, after the last request."""
        self._detectors: dict[str, Detector] = {}
        self._workers = full_pool(usable_cores() + 2, "request-worker")
        self._shard = Shard.parse(settings.shard)
        self._supervisor: Supervisor | None = None
        self._broadcasts: dict[Camera, Broadcast] = {}
        self.snapshots = Snapshots()
        self.journal = Journal(database_path(self._shard.number), settings.events) if settings.events else None
        self.viewers = 0
        """Open streams of results or pictures."""
        self.metrics = Metrics()
        self.metrics.watch("viewers", "Open streams of results or pictures.", lambda: self.viewers)
        self.metrics.watch("ready", "1 once every model is loaded.", lambda: self.is_ready)
        self.metrics.watch(
            "queued_bytes", "Memory held by requests.", lambda: self.budget.used + self.budget_before_key.used
        )

    def load(self) -> None:
        """Takes minutes when an engine is built; the probes answer meanwhile."""
        if self.journal:  # first, so that stored events go out while an engine is built
            self.resources.enter_context(self.journal)
            self.metrics.registry.register(EventMetrics(self.journal.status))
        detectors: dict[str, Detector] = {}
        for settings in self.settings.models:
            detector = self.resources.enter_context(Detector(settings))
            if detector.model.backend == "tensorrt":
                open_gpu(detector.gpu).sleep_in_waits()
            name = detector.model.name
            if name in detectors:
                raise SettingsError(f"two models are named '{name}'; give each its own 'name'")
            detector.batcher.on_batch = self.metrics.batch_observer(name)
            detectors[name] = detector
        self._start_cameras(detectors)
        self._detectors = detectors
        log.info("ready: %s", ", ".join(detectors))

    def _start_cameras(self, detectors: dict[str, Detector]) -> None:
        def detector_for(name: str | None) -> Detector:
            if name is not None and name not in detectors:
                raise InputError(f"a camera's model is '{name}', but there is only: {', '.join(detectors)}")
            return next(iter(detectors.values())) if name is None else detectors[name]

        try:
            supervisor = Supervisor(detector_for, self.settings.cameras, self._shard)
        except InputError as error:
            raise SettingsError(str(error)) from None
        for camera in supervisor.list():
            if camera.settings.outputs.publish or camera.settings.outputs.record:
                self._broadcasts[camera] = broadcast = Broadcast(camera)
                self.resources.callback(broadcast.join)
        if self.journal:
            supervisor.on_camera(self.journal.follow)
        self._supervisor = self.resources.enter_context(supervisor)
        labels = {name: detector.model.labels for name, detector in detectors.items()}
        self.metrics.registry.register(CameraMetrics(self.statuses, lambda: self.snapshots.drawn, labels))

    def statuses(self) -> list[dict[str, Any]]:
        return [self.status_of(camera) for camera in (self._supervisor.list() if self._supervisor else ())]

    def status_of(self, camera: Camera) -> dict[str, Any]:
        broadcast = self._broadcasts.get(camera)
        return {**camera.status(), "outputs": broadcast.status() if broadcast else {}}

    @property
    def cameras(self) -> Supervisor:
        self.detector()  # 503 while the models load
        assert self._supervisor
        return self._supervisor

    def return_memory(self) -> None:
        """Call it now and then. glibc would keep all that it ever held, which a Jetson's GPU could use."""
        self._workers.submit(heap.return_free_memory)

    def close(self) -> None:
        self._workers.shutdown()
        self.snapshots.close()
        self.resources.close()

    @property
    def is_ready(self) -> bool:
        return bool(self._detectors) and not self.fault

    def check_health(self) -> None:
        if self.fault:
            raise BusyError(f"{self.fault}; gridsight exits, to be started again")

    @property
    def detectors(self) -> dict[str, Detector]:
        self.check_health()
        if not self._detectors:
            detail = "the models are loading, which takes minutes when an engine is first built; see /readyz"
            raise HTTPException(503, detail, {"Retry-After": "5"})
        return self._detectors

    def detector(self, name: str | None = None) -> Detector:
        """Without a name, the first."""
        detectors = self.detectors
        if name is None:
            return next(iter(detectors.values()))
        if name not in detectors:
            raise HTTPException(404, f"no model is named '{name}'; there is: {', '.join(detectors)}")
        return detectors[name]

    async def off_loop(self, function: Callable[..., T], *arguments: Any) -> T:
        """For all that decodes, draws or waits."""
        return await asyncio.get_running_loop().run_in_executor(self._workers, function, *arguments)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
