"""1080p HEVC at 30 frames a second: RTSP cameras through the service, and a file through the CLI."""

from __future__ import annotations

import json
import os
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator

import httpx
import psutil

from benchmarks.bench import Bench, Rows
from benchmarks.photos import lines_per_second, resident_mb
from gridsight import open_video
from tests.rtsp import RtspServer, wait_until
from tests.server import Server, serve

_RATE = 30
_REGIONS = {
    "zones": [{"name": "aisle", "points": [[0.2, 0.3], [0.7, 0.3], [0.7, 0.9], [0.2, 0.9]]}],
    "lines": [{"name": "middle", "points": [[0.5, 0], [0.5, 1]]}],
}


def cameras(bench: Bench) -> Rows:
    return {f"{count} RTSP cameras": _measure(bench, count) for count in bench.cameras}


def two_cores(bench: Bench) -> Rows:
    return {"40 RTSP cameras, the service on two cores": _measure(bench, 40, cores=2)}


def analytics(bench: Bench) -> Rows:
    return {"64 RTSP cameras with tracks, a zone and a line": _measure(bench, 64, track=True, **_REGIONS)}


def watched(bench: Bench) -> Rows:
    count, pictures = 8, []
    with _serving(bench, count) as server:

        def watch(camera: int) -> None:
            with suppress(httpx.HTTPError), server.http.stream("GET", f"/v1/streams/c{camera}/annotated.mjpg") as reply:
                for chunk in reply.iter_raw():
                    pictures.extend([time.monotonic()] * chunk.lower().count(b"content-type: image/jpeg"))

        for camera in range(count):
            threading.Thread(target=watch, args=(camera,), daemon=True).start()
        opens = time.monotonic() + 1
        time.sleep(1 + bench.seconds)
        seen = sum(opens <= moment < opens + bench.seconds for moment in pictures)
    return {"Annotated MJPEG, each of 8 cameras": {"per_second": seen / count / bench.seconds}}


def file(bench: Bench) -> Rows:
    rate = lines_per_second("detect", *[str(bench.clip)] * 3, *bench.options)
    with open_video(bench.clip) as video:
        arrivals = [time.perf_counter() for _ in video]
    alone = {"per_second": (len(arrivals) - 1) / (arrivals[-1] - arrivals[0]), "decoder": video.decoder}
    return {"CLI, a video to JSON Lines": {"per_second": rate}, "open_video alone": alone}


def _statuses(server: Server) -> list[dict[str, Any]]:
    return list(server.http.get("/v1/streams").raise_for_status().json()["streams"])


@contextmanager
def _serving(bench: Bench, count: int, cores: int | None = None, **settings: Any) -> Iterator[Server]:
    """All cameras show one stream, so their frames arrive in bursts: the hardest case for latency."""
    with tempfile.TemporaryDirectory() as folder, RtspServer(folder) as rtsp:
        url, config = rtsp.publish(bench.clip).url, Path(folder, "settings.yaml")
        config.write_text(json.dumps({"cameras": [{"id": f"c{n}", "source": url, **settings} for n in range(count)]}))
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(allowed)[:cores])  # of this thread, which the service inherits
        with serve("--config", config, *bench.options, env={"GRIDSIGHT_STATE_DIR": folder}) as server:
            os.sched_setaffinity(0, allowed)
            with suppress(AssertionError):  # cameras that never start count as lost frames
                wait_until(lambda: time.sleep(0.5) or all(each["frames"] > _RATE for each in _statuses(server)), 30)
            yield server


def _measure(bench: Bench, count: int, cores: int | None = None, **settings: Any) -> dict[str, Any]:
    with _serving(bench, count, cores, **settings) as server:
        process = psutil.Process(server.process.pid)
        process.cpu_percent()
        before, started = _statuses(server), time.monotonic()
        time.sleep(max(bench.seconds, 10))  # the service keeps the latencies of a camera's last 10 s
        after, seconds = _statuses(server), time.monotonic() - started
        frames, dropped = (sum(b[key] - a[key] for a, b in zip(before, after)) for key in ("frames", "dropped"))
        latencies = [each["latency_ms"] for each in after if each["latency_ms"]]
        return {
            "per_second": frames / seconds,
            **{f"{level}_ms": max(each[level] for each in latencies) for level in ("p50", "p99")},
            "of_sent_percent": 100 * frames / (count * _RATE * seconds),
            "dropped_percent": 100 * dropped / (frames + dropped),
            "decoder": ",".join({str(each["decoder"]) for each in after}),
            "cores_used": process.cpu_percent() / 100,
            "memory_mb": resident_mb(process.pid),
        }
