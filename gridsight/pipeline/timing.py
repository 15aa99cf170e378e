"""Measures a detector: rate, latency, and the time of each stage and layer."""

from __future__ import annotations

import itertools
import json
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import onnx
import orjson
from numpy.typing import NDArray

from gridsight.core.job import Job
from gridsight.engines.cpu import open_session
from gridsight.engines.trt.lane import TensorRtLane
from gridsight.engines.twins import open_with_twins
from gridsight.kernels.preprocess import preprocess
from gridsight.media.photos import Photo
from gridsight.pipeline.detector import Detector, Picture


def _for(seconds: float, items: Sequence[Any]) -> Iterator[Any]:
    """The items round and round until the time is up, and at least one."""
    deadline = time.perf_counter() + seconds
    for item in itertools.cycle(items):
        yield item
        if time.perf_counter() > deadline:
            return


def rate(detector: Detector, pictures: Sequence[Picture], seconds: float) -> float:
    """Pictures a second, with the detector kept full."""
    detector(list(pictures))
    started = time.perf_counter()
    count = sum(future.result() is not None for future in detector.map(_for(seconds, pictures)))
    return count / (time.perf_counter() - started)


def latencies(call: Callable[[Any], object], items: Sequence[Any], seconds: float) -> list[float]:
    """Seconds for each call, made one at a time."""
    call(items[0])
    times = []
    for item in _for(seconds, items):
        started = time.perf_counter()
        call(item)
        times.append(time.perf_counter() - started)
    return times


def percentiles_ms(times: Sequence[float]) -> dict[str, float]:
    return {f"p{level}_ms": round(1000 * float(np.percentile(times, level)), 2) for level in (50, 99)}


def stage_seconds(detector: Detector, photo: bytes, batch: int, runs: int) -> dict[str, float]:
    """Each stage's median time for a batch, run one after another."""
    times: defaultdict[str, list[float]] = defaultdict(list)
    last = time.perf_counter()

    def lap(stage: str) -> None:
        nonlocal last
        now = time.perf_counter()
        times[stage].append(now - last)
        last = now

    with detector.model.lane() as lane:
        for _ in range(runs):
            jobs = [Job(detector.decode(Photo(photo))) for _ in range(batch)]
            lap("decode")
            results = detector.model.detect_on(lane, jobs, lap)
            lap("boxes")
            orjson.dumps([found.to_dict() for found in results])
            lap("json")
    return {stage: statistics.median(laps) for stage, laps in times.items()}


def layer_seconds(detector: Detector, photo: bytes, batch: int, runs: int) -> dict[str, float]:
    """Each layer's mean time for a batch, after the runtime's fusions. Close the detector afterwards."""
    model = detector.model
    inputs = preprocess([Job(Photo(photo).decode())], model.recipe.input)
    with model.lane() as lane:
        if isinstance(lane, TensorRtLane):
            return lane.layer_seconds(inputs.repeat(batch, axis=0), runs)
        assert model.file.graph is not None
        source = model.recipe.layout.input
        feed = {source.name: inputs.repeat(lane.max_batch, axis=0).astype(source.dtype)}
        return _traced_seconds(model.file.graph, feed, runs)


def _traced_seconds(graph: onnx.ModelProto, feed: dict[str, NDArray[Any]], runs: int) -> dict[str, float]:
    seconds: defaultdict[str, float] = defaultdict(float)
    with tempfile.TemporaryDirectory() as folder:
        sessions = []

        def open_traced(part: onnx.ModelProto) -> Any:
            sessions.append(open_session(part, tempfile.mkdtemp(dir=folder)))
            return sessions[-1]

        runner = open_with_twins(graph, open_traced)
        for _ in range(runs):
            runner.run([output.name for output in graph.graph.output], feed)
        for session in sessions:
            for event in json.loads(Path(session.end_profiling()).read_bytes()):
                layer, is_kernel, _ = event["name"].rpartition("_kernel_time")
                if is_kernel:
                    seconds[layer] += event["dur"] / 1e6 / runs
    return dict(seconds)
