import pytest

from gridsight.kernels.cluster import cluster
from gridsight.kernels.once import cluster_on_gpu, preprocess_on_gpu
from gridsight.kernels.preprocess import preprocess


@pytest.fixture
def run_preprocess(backend):
    return preprocess if backend == "cpu" else preprocess_on_gpu


@pytest.fixture
def run_cluster(backend):
    return cluster if backend == "cpu" else cluster_on_gpu
