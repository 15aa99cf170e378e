"""A model loaded on a backend."""

from __future__ import annotations

import logging
import queue
from contextlib import contextmanager
from typing import Any, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from gridsight.core.detections import Detections
from gridsight.core.errors import DeviceError, GridsightError, InputError
from gridsight.core.job import Job
from gridsight.engines import cpu
from gridsight.engines.lane import Lane, Recipe
from gridsight.engines.model_file import ModelFile, open_model
from gridsight.engines.results import ResultMaker
from gridsight.engines.trt import lane as trt
from gridsight.gpu.device import CPU_REMEDY, gpu_present
from gridsight.settings.model import Backend, ClassRules, ModelSettings

log = logging.getLogger(__name__)


def choose_backend(wanted: Backend) -> tuple[Backend, str]:
    """The backend, and why. Where there is a GPU, `auto` never falls back to the CPU."""
    if wanted == "tensorrt" and not gpu_present():
        raise DeviceError(
            f"the tensorrt backend needs an NVIDIA GPU, and none is visible; in Docker use the NVIDIA runtime, "
            f"{CPU_REMEDY}"
        )
    if wanted != "auto":
        return wanted, "it was asked for"
    return ("tensorrt", "an NVIDIA GPU is present") if gpu_present() else ("cpu", "no NVIDIA GPU is visible")


def describe(file: ModelFile, recipe: Recipe) -> dict[str, Any]:
    """What is known of a model without running it, as JSON values."""
    layout, settings = recipe.layout, file.settings
    tensors = {"input": layout.input, "coverage": layout.coverage, "boxes": layout.boxes}
    hidden = {
        *ClassRules.model_fields,
        "classes",
        "labels",
        "tensors",
        "name",
        "model",
        "backend",
        "precision",
    }
    return {
        "name": settings.name or file.path.stem,
        "file": file.path.name,
        "tensors": {role: {"name": t.name, "shape": list(t.shape), "dtype": t.dtype} for role, t in tensors.items()},
        "width": layout.width,
        "height": layout.height,
        "stride": layout.stride,
        "labels": list(recipe.labels),
        "settings": {
            **settings.model_dump(mode="json", exclude=hidden),
            "classes": {label: rules.model_dump() for label, rules in zip(recipe.labels, recipe.rules)},
        },
    }


class Model:
    """Safe to call from many threads: each call borrows a free lane."""

    def __init__(self, settings: ModelSettings) -> None:
        file = open_model(settings)
        self.settings = file.settings
        self.backend, reason = choose_backend(file.settings.backend)
        log.info("backend %s: %s", self.backend, reason)
        self._lanes = cpu.open_lanes(file) if self.backend == "cpu" else trt.open_lanes(file)
        self.lane_count = len(self._lanes)
        self.max_batch = min(lane.max_batch for lane in self._lanes)
        self.recipe = self._lanes[0].recipe
        self._results = ResultMaker(self.recipe)
        self._free: queue.SimpleQueue[Lane | None] = queue.SimpleQueue()
        for lane in self._lanes:
            self._free.put(lane)
        self.description = {
            **describe(file, self.recipe),
            "backend": self.backend,
            "backend_reason": reason,
            "precision": self._lanes[0].precision,
            "devices": list(dict.fromkeys(lane.device for lane in self._lanes)),
            "max_batch": self.max_batch,
        }
        self.name: str = self.description["name"]

    @property
    def labels(self) -> tuple[str, ...]:
        return self.recipe.labels

    def detect(self, jobs: Sequence[Job]) -> list[Detections]:
        """At most `max_batch` jobs."""
        with self._lane(len(jobs)) as lane:
            rows = lane.detect(jobs)
        return self._results(rows, jobs)

    def infer(self, batch: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The network alone, on a preprocessed batch of any size: coverage and boxes."""
        expected = self.recipe.layout.input.shape[1:]
        if batch.shape[1:] != expected or not len(batch):
            raise InputError(f"the input must have the shape {('N', *expected)}, not {batch.shape}")
        parts = []
        for start in range(0, len(batch), self.max_batch):
            part = batch[start : start + self.max_batch]
            with self._lane(len(part)) as lane:
                parts.append(lane.infer(part))
        coverage, boxes = map(np.concatenate, zip(*parts))
        return coverage, boxes

    def close(self) -> None:
        """Waits for the batches under way."""
        lanes, self._lanes = self._lanes, []
        for _ in lanes:
            self._free.get()
        self._free.put(None)
        for lane in lanes:
            lane.close()

    @contextmanager
    def _lane(self, batch_size: int) -> Iterator[Lane]:
        if not 1 <= batch_size <= self.max_batch:
            raise ValueError(f"a batch holds 1 to {self.max_batch} pictures, not {batch_size}")
        lane = self._free.get()
        try:
            if lane is None:
                raise GridsightError(f"the model {self.name} is closed")
            yield lane
        finally:
            self._free.put(lane)
