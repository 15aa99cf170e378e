"""What `/metrics` reports."""

from __future__ import annotations

from functools import lru_cache
from typing import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_SIZES = (1, 2, 4, 8, 16, 32, 64)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        requests = Counter("gridsight_requests", "Requests answered.", ["route", "status"], registry=registry)
        seconds = self._histogram("request_seconds", "From a request's headers to its reply's.", "route", _SECONDS)
        self._series = lru_cache(maxsize=None)(
            lambda route, status: (requests.labels(route, status), seconds.labels(route))
        )
        self._batch_size = self._histogram("batch_size", "Pictures in a batch.", "model", _SIZES)
        self._batch_seconds = self._histogram("batch_seconds", "From pixels to boxes, for a batch.", "model", _SECONDS)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        """`route` is a function's name, never a client's own text: each value makes a series."""
        counter, histogram = self._series(route, status)
        counter.inc()
        histogram.observe(seconds)

    def batch_observer(self, model: str) -> Callable[[int, float], None]:
        sizes, durations = self._batch_size.labels(model), self._batch_seconds.labels(model)

        def observe(size: int, seconds: float) -> None:
            sizes.observe(size)
            durations.observe(seconds)

        return observe

    def watch(self, name: str, text: str, read: Callable[[], float]) -> None:
        Gauge(f"gridsight_{name}", text, registry=self.registry).set_function(read)

    def _histogram(self, name: str, text: str, label: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"gridsight_{name}", text, [label], buckets=buckets, registry=self.registry)
