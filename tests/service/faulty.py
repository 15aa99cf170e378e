"""`gridsight`, with a CPU backend that breaks as a GPU can. The file that FAULT names says how, and for which label."""

import ctypes
import os
import time
from pathlib import Path

from gridsight.cli import main
from gridsight.core.errors import DeviceError
from gridsight.engines.cpu import CpuLane

detect, infer = CpuLane.detect, CpuLane.infer


def detect_in_little_memory(lane, jobs, lap=None):
    if any(job.frame.width > 1000 for job in jobs):
        raise DeviceError("out of memory")
    return detect(lane, jobs, lap)


def infer_or_break(lane, batch):
    fault, _, label = Path(os.environ["FAULT"]).read_text().partition(" ")
    if label in lane.recipe.labels:
        if fault == "poisoned":
            raise DeviceError("an illegal memory access")
        # PyDLL keeps the interpreter lock.
        {"hung": time.sleep, "frozen": ctypes.PyDLL(None).sleep}[fault](600)
    return infer(lane, batch)


if __name__ == "__main__":
    CpuLane.detect, CpuLane.infer = detect_in_little_memory, infer_or_break
    main()
