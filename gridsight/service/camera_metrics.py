"""Cameras' series, read from their status at each scrape, so that a removed camera leaves none."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Mapping, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector


class CameraMetrics(Collector):
    def __init__(
        self,
        statuses: Callable[[], list[dict[str, Any]]],
        jpegs: Callable[[], int],
        labels: Mapping[str, Sequence[str]],
    ) -> None:
        """`labels` are each model's."""
        self._statuses, self._jpegs, self._labels = statuses, jpegs, labels

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"gridsight_camera_{name}", text, labels=["camera", *labels])

        def counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"gridsight_camera_{name}", text, labels=["camera", *labels])

        up = gauge("up", "1 while the camera is live.")
        latency = gauge("latency_seconds", "From a frame's arrival to its result, of late.", "percentile")
        counts = {
            "frames": counter("frames", "Frames that gave a result."),
            "dropped": counter("dropped", "Frames that gave way to newer ones."),
            "retries": counter("retries", "Connections that failed or were lost."),
            "carried": counter("carried", "Frames that the motion gate spared the model."),
        }
        tracks = gauge("tracks", "Objects being tracked.")
        zones: dict[str, GaugeMetricFamily | CounterMetricFamily] = {
            "occupancy": gauge("zone_occupancy", "Objects in the zone.", "zone", "label"),
            "entered": counter("zone_entered", "Objects that entered the zone.", "zone", "label"),
            "left": counter("zone_left", "Objects that left the zone.", "zone", "label"),
            "dwell_seconds": counter("zone_dwell_seconds", "The stays of those that left.", "zone", "label"),
        }
        crossings = counter("line_crossings", "Objects that crossed the line.", "line", "direction", "label")
        output_up = gauge("output_up", "1 while the output is being written.", "output")
        output_dropped = counter("output_dropped", "Frames that the output was too slow for.", "output")
        for status in self._statuses():
            id, labels = status["id"], self._labels[status["model"]]
            up.add_metric([id], status["state"] == "live")
            for key, family in counts.items():
                family.add_metric([id], status[key])
            tracks.add_metric([id], status["tracks"])
            for zone, key, label, count in _flat(status["zones"], labels):
                zones[key].add_metric([id, zone, label], count)
            for line, direction, label, count in _flat(status["lines"], labels):
                crossings.add_metric([id, line, direction, label], count)
            for percentile, milliseconds in (status["latency_ms"] or {}).items():
                latency.add_metric([id, percentile], milliseconds / 1000)
            for name, output in status["outputs"].items():
                output_dropped.add_metric([id, name], output["dropped"])
                if "state" in output:
                    output_up.add_metric([id, name], output["state"] == "live")
        yield CounterMetricFamily("gridsight_camera_jpegs", "Pictures drawn for viewers.", self._jpegs())
        yield from (up, latency, *counts.values(), output_up, output_dropped, tracks, *zones.values(), crossings)


def _flat(regions: dict[str, Any], labels: Sequence[str]) -> Iterator[tuple[str, str, str, float]]:
    """With zeros: Prometheus sees no increase in a series that begins at 1."""
    for name, counts in regions.items():
        for key, by_label in counts.items():
            yield from ((name, key, label, by_label.get(label, 0)) for label in dict.fromkeys(labels))
