"""1080p JPEGs to boxes, through Python, the CLI and REST."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Iterator

import psutil

from benchmarks import load
from benchmarks.bench import Bench, Rows
from benchmarks.rivals import tao_style
from benchmarks.stock import open_stock
from gridsight.engines.cpu import usable_cores
from gridsight.pipeline import timing
from tests.rtsp import free_port
from tests.server import GRIDSIGHT, serve


def python(bench: Bench) -> Rows:
    with bench.detector() as detector:
        rate = timing.rate(detector, bench.jpegs, bench.seconds)
        times = timing.latencies(detector, bench.jpegs, bench.seconds)
    return {"Python, JPEG to Detections": {"per_second": rate, **timing.percentiles_ms(times)}}


def tao(bench: Bench) -> Rows:
    """A picture's latency is its batch's."""
    with closing(open_stock(bench.model, bench.backend, len(bench.jpegs))) as network:
        size = len(network.input)
        batches = [bench.jpegs[start : start + size] for start in range(0, len(bench.jpegs), size)]
        agreement = bench.agreement([found for batch in batches for found in tao_style(network, batch)])
        times = timing.latencies(lambda batch: tao_style(network, batch), batches, bench.seconds)
    rate = size * len(times) / sum(times)
    return {"TAO style": {"per_second": rate, **timing.percentiles_ms(times), "agreement": agreement}}


def folder(bench: Bench) -> Rows:
    """Timed from the first result to the last, which leaves the start out."""
    count = 4000 if bench.backend == "tensorrt" else 100
    with tempfile.TemporaryDirectory() as directory:
        for index in range(count):
            Path(directory, f"{index}.jpg").write_bytes(bench.jpegs[index % len(bench.jpegs)])
        return {"CLI, a folder to JSON Lines": {"per_second": lines_per_second("detect", directory, *bench.options)}}


def lines_per_second(*arguments: str) -> float:
    with subprocess.Popen([*GRIDSIGHT, "--quiet", *arguments], stdout=subprocess.PIPE) as process:
        assert process.stdout
        arrivals = [time.perf_counter() for _ in process.stdout]
    if process.returncode:
        raise RuntimeError(f"gridsight {arguments[0]} ended with code {process.returncode}")
    return (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])


def rest(bench: Bench) -> Rows:
    bench.detector().close()  # so that the start finds its engine cached
    started = time.perf_counter()
    with serve(*bench.options) as server:
        ready = time.perf_counter() - started
        many, one = _many_clients(bench, server.port), _one_client(bench, server.port)
        memory = resident_mb(server.process.pid)
    return {"REST, many clients": many, "REST, one client": one, "Service": {"start_s": ready, "memory_mb": memory}}


def rival(bench: Bench) -> Rows:
    cores = usable_cores()
    trials = []
    for processes, threads in sorted({(1, 1), (1, cores), (2, cores // 2 or 1), (min(4, cores), cores // 4 + 1)}):
        with _rival_server(bench, processes, threads) as port:
            setup = {"processes": processes, "threads": threads}
            if threads == processes == 1:
                alone = {**_one_client(bench, port), **setup}
            else:
                trials.append({**_many_clients(bench, port), **setup})
    best = max(trials, key=lambda trial: trial["per_second"])
    return {"Tuned rival, many clients": best, "Tuned rival, one client": alone}


def resident_mb(pid: int) -> float:
    process = psutil.Process(pid)
    return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]) / 1e6


def _many_clients(bench: Bench, port: int) -> dict[str, Any]:
    with load.connect(port) as connection:
        replies = [json.loads(load.post(connection, load.request_for(jpeg))) for jpeg in bench.jpegs]
    times = load.latencies(port, bench.jpegs, 4 * usable_cores(), bench.seconds)
    agreement = bench.agreement([reply["detections"] for reply in replies])
    return {"per_second": len(times) / bench.seconds, **timing.percentiles_ms(times), "agreement": agreement}


def _one_client(bench: Bench, port: int) -> dict[str, Any]:
    times = load.latencies(port, bench.jpegs, 1, bench.seconds)
    return {"per_second": len(times) / bench.seconds, **timing.percentiles_ms(times)}


@contextmanager
def _rival_server(bench: Bench, processes: int, threads: int) -> Iterator[int]:
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.rival_server", *map(str, (bench.model, bench.backend, port, threads))]
    with ExitStack() as stack:
        servers = [stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)) for _ in range(processes)]
        for server in servers:
            stack.callback(server.kill)
        if not all(server.stdout and server.stdout.readline() for server in servers):
            raise RuntimeError("the rival's server did not start")
        yield port
