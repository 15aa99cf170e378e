"""The network alone, as its makers' tools run it: what the rivals are built on, and the limit for all."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.graph import Graphed
from gridsight.engines.bindings import find_layout
from gridsight.engines.model_file import onnx_tensors, read_onnx
from gridsight.engines.trt.build import BuildOptions
from gridsight.engines.trt.cache import load_engine
from gridsight.gpu.device import open_gpu
from gridsight.gpu.stream import Stream
from gridsight.settings.model import ModelSettings


class StockEngine:
    """As `trtexec --fp16 --useCudaGraph`: FP32 NCHW input, one static batch size, one context."""

    def __init__(self, model: Path, batch: int) -> None:
        graph = read_onnx(model)
        self.layout = find_layout(onnx_tensors(graph), ModelSettings(model=str(model)))
        source = next(value for value in graph.graph.input if value.name == self.layout.input.name)
        source.type.tensor_type.shape.dim[0].dim_value = batch
        self._gpu = open_gpu(0)
        with self._gpu.current():
            options = BuildOptions("fp16", batch, workspace=4 << 30)
            engine, _ = load_engine(graph, options, self._gpu, f"{model.stem}-stock{batch}")
            self._stream = Stream(self._gpu)
            self._network = Graphed(engine, self._stream, batch)
            self._host = {tensor.name: self._stream.mapped(tensor.shape, tensor.dtype)[0] for tensor in engine.tensors}
            self.input = self._host[self.layout.input.name]
            self.input[:] = 0

    def compute(self, times: int) -> None:
        """On the input that is already on the GPU, with no copies."""
        with self._gpu.current():
            for _ in range(times):
                self._network.launch()
            self._stream.wait()

    def run(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Coverage and boxes for `input`."""
        outputs, addresses = (self.layout.coverage.name, self.layout.boxes.name), self._network.addresses
        with self._gpu.current():
            self._stream.upload(addresses[self.layout.input.name], self.input)
            self._network.launch()
            for name in outputs:
                self._stream.download(self._host[name], addresses[name])
            self._stream.wait()
        return self._host[outputs[0]], self._host[outputs[1]]

    def close(self) -> None:
        with self._gpu.current():
            self._network.close()


class StockSession:
    """ONNX Runtime, by default with its own settings."""

    def __init__(self, model: Path, threads: int = 0) -> None:
        import onnxruntime  # after gridsight, which turns its telemetry off

        self.layout = find_layout(onnx_tensors(read_onnx(model)), ModelSettings(model=str(model)))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])
        self.input = np.zeros((1, *self.layout.input.shape[1:]), np.float32)

    def compute(self, times: int) -> None:
        for _ in range(times):
            self.run()

    def run(self) -> tuple[NDArray[Any], NDArray[Any]]:
        names = [self.layout.coverage.name, self.layout.boxes.name]
        coverage, boxes = self._session.run(names, {self.layout.input.name: self.input})
        return coverage, boxes

    def close(self) -> None:
        del self._session


def open_stock(model: Path, backend: str, batch: int = 1, threads: int = 0) -> StockEngine | StockSession:
    return StockEngine(model, batch) if backend == "tensorrt" else StockSession(model, threads)
