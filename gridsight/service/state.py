"""What the routes share: the models, the budget, the worker threads and the metrics."""

from __future__ import annotations

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Callable, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request

from gridsight.core.errors import SettingsError
from gridsight.engines.cpu import usable_cores
from gridsight.pipeline.detector import Detector
from gridsight.service.access import Access
from gridsight.service.budget import Budget
from gridsight.service.metrics import Metrics
from gridsight.settings.service import ServiceSettings

log = logging.getLogger(__name__)
T = TypeVar("T")


class Service:
    def __init__(self, settings: ServiceSettings, access: Access) -> None:
        self.settings, self.access = settings, access
        self.max_body = settings.max_body_mb << 20
        self.budget = Budget(settings.max_queued_mb << 20)
        self.budget_before_key = Budget(self.budget.limit // 8)
        """For forms that carry their key inside: strangers must not crowd out those who have shown theirs."""
        self.stopping = threading.Event()
        """Set at the first signal. A reply that streams must end when it sees this."""
        self.resources = ExitStack()
        """Closed, last first, after the last request."""
        self._detectors: dict[str, Detector] = {}
        self._workers = ThreadPoolExecutor(usable_cores() + 2, thread_name_prefix="request-worker")
        self.metrics = Metrics()
        self.metrics.watch("ready", "1 once every model is loaded.", lambda: bool(self._detectors))
        self.metrics.watch(
            "queued_bytes", "Memory held by requests.", lambda: self.budget.used + self.budget_before_key.used
        )

    def load(self) -> None:
        """Takes minutes when an engine is built; the probes answer meanwhile."""
        detectors: dict[str, Detector] = {}
        for settings in self.settings.models:
            detector = self.resources.enter_context(Detector(settings))
            name = detector.model.name
            if name in detectors:
                raise SettingsError(f"two models are named '{name}'; give each its own 'name'")
            detector.batcher.on_batch = self.metrics.batch_observer(name)
            detectors[name] = detector
        self._detectors = detectors
        log.info("ready: %s", ", ".join(detectors))

    def close(self) -> None:
        self._workers.shutdown()
        self.resources.close()

    @property
    def detectors(self) -> dict[str, Detector]:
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
