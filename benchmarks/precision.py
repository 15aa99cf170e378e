"""`python -m benchmarks.precision MODEL CALIBRATION...`: the engines that gridsight builds, in FP16 and in INT8.

`as_graph` is the GPU's own rate. `enqueued` also pays for the host's launches, which bound a small network.
"""

from __future__ import annotations

import argparse
import json
from contextlib import closing
from pathlib import Path
from typing import Any, Callable

import numpy as np

from benchmarks.graph import Graphed
from gridsight.engines.model_file import open_model
from gridsight.engines.trt.backend import Target, open_engine
from gridsight.gpu.stream import Stream
from gridsight.pipeline import timing
from gridsight.settings.model import ModelSettings

_RUNS, _SECONDS = 50, 3


def _measure(settings: ModelSettings, batch: int) -> dict[str, Any]:
    """Timed as the stock engine is, on blank pictures."""
    target = Target.of("gpu")

    def run(step: Callable[[], None]) -> None:
        for _ in range(_RUNS):
            step()
        stream.wait()

    with target.gpu.current():
        (engine, _), stream = open_engine(open_model(settings), target), Stream(target.gpu)
        layers = [name for name, _ in engine.layers()]
        with closing(Graphed(engine, stream, batch)) as network:
            rates = {
                name: round(batch * _RUNS / float(np.median(timing.latencies(run, [step], _SECONDS))))
                for name, step in (("as_graph", network.launch), ("enqueued", network.enqueue))
            }
    return {"pictures_per_second": rates, "layers": len(layers), "reformats": sum("Reformat" in n for n in layers)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("model", help="an ONNX file with a dynamic batch")
    parser.add_argument("calibrations", type=Path, nargs="+", help="calibration caches, or folders of photos")
    parser.add_argument("--batch", type=int, default=16)
    arguments = parser.parse_args()
    for calibration in (None, *arguments.calibrations):
        keys = {"precision": "int8", "calibration": str(calibration)} if calibration else {"precision": "fp16"}
        settings = ModelSettings.parse({"model": arguments.model, "max_batch": arguments.batch, **keys})
        print(json.dumps({**keys, **_measure(settings, arguments.batch)}), flush=True)


if __name__ == "__main__":
    main()
