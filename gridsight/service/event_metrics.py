"""The series of the event database and its receivers."""

from __future__ import annotations

from typing import Any, Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

# By the status's key. `up` is 1 while it has no error.
_OF_THE_STORE: dict[str, tuple[Any, str]] = {
    "up": (GaugeMetricFamily, "1 while the database can be written."),
    "stored": (GaugeMetricFamily, "Events in the database."),
    "bytes": (GaugeMetricFamily, "The database's size."),
    "waiting": (GaugeMetricFamily, "Events in memory, not yet stored."),
    "dropped": (CounterMetricFamily, "Events for which there was no room in memory."),
    "dropped_snapshots": (CounterMetricFamily, "Events that went without their snapshot."),
}
_OF_A_RECEIVER: dict[str, tuple[Any, str]] = {
    "up": (GaugeMetricFamily, "0 while its last attempt has failed."),
    "behind": (GaugeMetricFamily, "Stored events that it has yet to pass."),
    "delivered": (CounterMetricFamily, "Events that it acknowledged."),
    "failures": (CounterMetricFamily, "Attempts that failed."),
    "lost": (CounterMetricFamily, "Events that were pruned before it had them."),
}


class EventMetrics(Collector):
    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        for key, (kind, text) in _OF_THE_STORE.items():
            yield kind(f"gridsight_events_{key}", text, _value(status, key))
        for key, (kind, text) in _OF_A_RECEIVER.items():
            family = kind(f"gridsight_receiver_{key}", text, labels=["receiver"])
            for receiver in status["receivers"]:
                family.add_metric([receiver["name"]], _value(receiver, key))
            yield family


def _value(status: dict[str, Any], key: str) -> float:
    return float(status["error"] is None if key == "up" else status[key])
