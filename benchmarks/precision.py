"""`python -m benchmarks.precision MODEL CALIBRATION...`: the engines that gridsight builds, in FP16 and in INT8.

`as_graph` is the GPU's own rate. `enqueued` also pays for the host's launches, which bound a small network.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import math
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.stock import StockEngine
from gridsight.engines.model_file import open_model
from gridsight.engines.trt.backend import Target, open_engine
from gridsight.gpu.stream import Stream
from gridsight.pipeline import timing
from gridsight.settings.model import ModelSettings

_RUNS, _SECONDS = 50, 3


class _OurEngine(StockEngine):
    """Timed as the stock engine is, on blank pictures."""

    def __init__(self, settings: ModelSettings, batch: int) -> None:
        target = Target.of("gpu")
        self._gpu, self._cuda = target.gpu, ctypes.CDLL("libcuda.so.1")
        with self._gpu.current():
            self._engine, _ = open_engine(open_model(settings), target)
            self._stream, self._device = Stream(self._gpu), {}
            for tensor in self._engine.tensors:
                shape = (batch, *tensor.shape[1:])
                size = math.prod(shape) * np.dtype(tensor.dtype).itemsize
                self._device[tensor.name] = self._stream.buffer(size).address
                self._stream.zero(self._device[tensor.name], size)
                if tensor.is_input:
                    self._engine.set_shapes({tensor.name: shape})
            self.layers = [name for name, _ in self._engine.layers()]
            self._graph = self._capture()

    def enqueue(self, times: int) -> None:
        with self._gpu.current():
            for _ in range(times):
                self._engine.enqueue(self._device, self._stream)
            self._stream.wait()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("model", help="an ONNX file with a dynamic batch")
    parser.add_argument("calibrations", type=Path, nargs="+", help="calibration caches, or folders of photos")
    parser.add_argument("--batch", type=int, default=16)
    arguments = parser.parse_args()
    for calibration in (None, *arguments.calibrations):
        keys = {"precision": "int8", "calibration": str(calibration)} if calibration else {"precision": "fp16"}
        settings = ModelSettings.parse({"model": arguments.model, "max_batch": arguments.batch, **keys})
        with closing(_OurEngine(settings, arguments.batch)) as engine:
            rates = {
                name: round(arguments.batch * _RUNS / float(np.median(timing.latencies(run, [_RUNS], _SECONDS))))
                for name, run in (("as_graph", engine.compute), ("enqueued", engine.enqueue))
            }
            layers = {"layers": len(engine.layers), "reformats": sum("Reformat" in name for name in engine.layers)}
        print(json.dumps({**keys, "pictures_per_second": rates, **layers}), flush=True)


if __name__ == "__main__":
    main()
