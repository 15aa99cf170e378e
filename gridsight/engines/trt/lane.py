"""A batch's whole way on one CUDA stream: preprocess, engine, cluster."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any, Sequence

import numpy as np
from numpy.typing import NDArray

from gridsight.core.errors import DeviceError, ModelError
from gridsight.core.job import Job
from gridsight.engines.lane import Lane, Recipe
from gridsight.engines.model_file import ModelFile, onnx_tensors
from gridsight.engines.trt.build import BuildOptions
from gridsight.engines.trt.cache import load_engine
from gridsight.engines.trt.engine import Engine
from gridsight.gpu.device import Gpu, open_gpu
from gridsight.gpu.stream import Stream
from gridsight.kernels.cluster import Rows
from gridsight.kernels.cluster_gpu import Clusterer
from gridsight.kernels.preprocess_gpu import Preprocessor


def open_lanes(model: ModelFile) -> list[Lane]:
    """Two lanes a device, so that one batch is prepared and read while the other runs."""
    if model.graph is not None:
        Recipe.of(model, onnx_tensors(model.graph))  # refuse a wrong model or setting before minutes of building
    lanes: list[Lane] = []
    with ExitStack() as on_failure:
        for device in model.settings.device:
            if device.startswith("dla"):
                raise DeviceError("DLA cores are not supported yet; use --device gpu")
            gpu = open_gpu(int(device[3:] or 0))
            options = BuildOptions.of(model.settings, gpu)
            with gpu.current():
                if model.graph is None:
                    plan, precision = model.path.read_bytes(), "as built"
                    first = Engine(plan, str(model.path))
                else:
                    first, plan = load_engine(model.graph, options, gpu, model.path.stem)
                    precision = options.precision
                on_failure.callback(_close, gpu, first)
                # On 8.5 two contexts cannot share an engine's one profile, and weights are small.
                second = Engine(plan, str(model.path))
                on_failure.callback(_close, gpu, second)
                for engine in (first, second):
                    stream = Stream(gpu)
                    on_failure.callback(_close, gpu, stream)
                    recipe = Recipe.of(model, engine.tensors)
                    lanes.append(TensorRtLane(engine, stream, recipe, options.max_batch, precision))
        on_failure.pop_all()
    return lanes


def _close(gpu: Gpu, resource: Engine | Stream) -> None:
    with gpu.current():
        resource.close()


class TensorRtLane:
    def __init__(self, engine: Engine, stream: Stream, recipe: Recipe, max_batch: int, precision: str) -> None:
        self._engine, self._stream, self._gpu = engine, stream, stream.gpu
        self.recipe, self.precision, self.device = (
            recipe,
            precision,
            f"gpu{stream.gpu.index}: {stream.gpu.name}",
        )
        layout = recipe.layout
        self._min_batch, largest = engine.batch_range(layout.input.name)
        self.max_batch = max(min(max_batch, largest), self._min_batch)
        self._addresses = {}
        for tensor in engine.tensors:
            if min(tensor.shape[1:], default=1) < 0:
                raise ModelError(f"the engine's {tensor} has a dynamic size; only the batch may be dynamic")
            size = (
                max(self.max_batch, *tensor.shape[:1], 1)
                * math.prod(tensor.shape[1:])
                * np.dtype(tensor.dtype).itemsize
            )
            self._addresses[tensor.name] = stream.buffer(size).address
            stream.zero(self._addresses[tensor.name], size)
        self._preprocessor = Preprocessor(stream, recipe.input, layout.input.dtype, self.max_batch)
        self._clusterer = Clusterer(stream, recipe.grid, recipe.methods, layout.coverage.dtype, self.max_batch)
        # The first run loads TensorRT's kernels; no request should pay for that.
        self._enqueue_network(self.max_batch)
        stream.wait()

    def detect(self, jobs: Sequence[Job]) -> Rows:
        layout, addresses = self.recipe.layout, self._addresses
        with self._gpu.current():
            self._preprocessor.enqueue(jobs, addresses[layout.input.name])
            self._enqueue_network(len(jobs))
            thresholds = [job.threshold for job in jobs]
            self._clusterer.enqueue(addresses[layout.coverage.name], addresses[layout.boxes.name], thresholds)
            self._stream.wait()
            self._preprocessor.trim()
        return self._clusterer.rows()

    def infer(self, batch: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        layout = self.recipe.layout
        coverage, boxes = (np.empty((len(batch), *t.shape[1:]), t.dtype) for t in (layout.coverage, layout.boxes))
        with self._gpu.current():
            self._stream.upload(self._addresses[layout.input.name], np.ascontiguousarray(batch, layout.input.dtype))
            self._enqueue_network(len(batch))
            self._stream.download(coverage, self._addresses[layout.coverage.name])
            self._stream.download(boxes, self._addresses[layout.boxes.name])
            self._stream.wait()
        return coverage, boxes

    def close(self) -> None:
        _close(self._gpu, self._engine)
        _close(self._gpu, self._stream)

    def _enqueue_network(self, count: int) -> None:
        """A static engine runs its whole batch; the pictures past `count` are never read."""
        source = self.recipe.layout.input
        self._engine.set_shapes({source.name: (max(count, self._min_batch), *source.shape[1:])})
        self._engine.enqueue(self._addresses, self._stream)
