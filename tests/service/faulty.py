"""`gridsight`, with backends that break: a GPU really, and the CPU as a GPU can.

The file that FAULT names says how, and for which label.
"""

import ctypes
import os
import threading
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from gridsight.cli import main
from gridsight.core.errors import DeviceError
from gridsight.engines.cpu import CpuLane
from gridsight.engines.trt.lane import TensorRtLane
from gridsight.gpu.device import driver

KERNELS = Path(__file__).with_name("faults.cu")
taking = threading.Lock()
detect, infer = CpuLane.detect, CpuLane.infer
detect_on_gpu, enqueue_network = TensorRtLane.detect, TensorRtLane._enqueue_network


def fault_of(lane):
    fault, _, label = Path(os.environ["FAULT"]).read_text().partition(" ")
    return fault if label in lane.recipe.labels else None


def detect_in_little_memory(lane, jobs, lap=None):
    if any(job.frame.width > 1000 for job in jobs):
        raise DeviceError("out of memory")
    return detect(lane, jobs, lap)


def infer_or_break(lane, batch):
    if fault := fault_of(lane):
        if fault == "poisoned":
            raise DeviceError("an illegal memory access")
        # PyDLL keeps the interpreter lock.
        {"hung": time.sleep, "frozen": ctypes.PyDLL(None).sleep}[fault](600)
    return infer(lane, batch)


@lru_cache(maxsize=None)
def take_all_memory(gpu):
    """The cache holds it until the process ends."""
    taken = []
    with gpu.current():
        for size in (1 << power for power in range(32, 7, -3)):
            with suppress(driver().MemoryError):
                while True:
                    taken.append(driver().mem_alloc(size))
    return taken


def detect_on_a_full_gpu(lane, jobs, lap=None):
    if fault_of(lane) == "full":
        with taking:
            take_all_memory(lane._gpu)
    return detect_on_gpu(lane, jobs, lap)


@lru_cache(maxsize=None)
def kernels_of(stream):
    return {name: stream.kernel(KERNELS, name, "P") for name in ("poisoned", "hung")}


def enqueue_network_and_fault(lane, count):
    enqueue_network(lane, count)
    # A lane's warm-up loads them: beside a hung kernel, loading would wait.
    if launch := kernels_of(lane._stream).get(fault_of(lane)):
        launch((1, 1), (1, 1, 1), 0)


if __name__ == "__main__":
    CpuLane.detect, CpuLane.infer = detect_in_little_memory, infer_or_break
    TensorRtLane.detect, TensorRtLane._enqueue_network = detect_on_a_full_gpu, enqueue_network_and_fault
    main()
