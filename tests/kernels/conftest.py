from contextlib import contextmanager

import numpy as np
import pytest

from gridsight.gpu.device import open_gpu
from gridsight.gpu.stream import Stream
from gridsight.gpu.upload import Uploader
from gridsight.kernels.cluster import cluster
from gridsight.kernels.cluster_gpu import Clusterer
from gridsight.kernels.preprocess import preprocess
from gridsight.kernels.preprocess_gpu import Preprocessor


@contextmanager
def gpu_stream():
    gpu = open_gpu(0)
    with gpu.current():
        stream = Stream(gpu)
        try:
            yield stream
        finally:
            stream.close()


def preprocess_on_gpu(jobs, spec, dtype="float32"):
    batch = np.empty((len(jobs), len(spec.mix), spec.height, spec.width), dtype)
    with gpu_stream() as stream:
        target = stream.buffer(batch.nbytes)
        planes = Uploader(stream, len(jobs)).enqueue(job.frame for job in jobs)
        Preprocessor(stream, spec, dtype, len(jobs)).enqueue(jobs, planes, target.address)
        stream.download(batch, target.address)
        stream.wait()
    return batch


def cluster_on_gpu(coverage, boxes, grid, methods, thresholds):
    with gpu_stream() as stream:
        clusterer = Clusterer(stream, grid, methods, coverage.dtype.name, len(coverage))
        clusterer.enqueue(stream.constant(coverage).address, stream.constant(boxes).address, thresholds)
        stream.wait()
        return clusterer.rows()


@pytest.fixture
def run_preprocess(backend):
    return preprocess if backend == "cpu" else preprocess_on_gpu


@pytest.fixture
def run_cluster(backend):
    return cluster if backend == "cpu" else cluster_on_gpu
