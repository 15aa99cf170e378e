"""The cost volume of FlowNet and PWC-Net: how well each patch of one map matches the patches near it in another."""

from __future__ import annotations

import itertools
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import NonNegativeInt, PositiveInt

from gridsight.kernels.plugins.layer import Array, Kind, Layer, Shape, require, require_maps


class Correlation(Layer):
    """One output channel for each displacement, row by row: the mean product over channels and patch."""

    source = Path(__file__).with_suffix(".cuh")
    inputs = (Kind.REAL, Kind.REAL)

    max_displacement: NonNegativeInt
    pad_size: NonNegativeInt = 0
    kernel_size: PositiveInt = 1
    # Between patches of the first map, and between displacements.
    stride1: PositiveInt = 1
    stride2: PositiveInt = 1

    def shapes(self, *inputs: Shape) -> list[Shape]:
        require_maps(*inputs)
        first, second = inputs
        require(first[1:] == second[1:], "both maps must have the same shape")
        require(self.kernel_size % 2 == 1, "kernel_size must be odd")
        margin = 2 * (self.max_displacement - self.pad_size) + self.kernel_size
        require(min(first[2:]) >= margin, "the maps are too small for this displacement and padding")
        return [(first[0], len(self._shifts()) ** 2, *((size - margin) // self.stride1 + 1 for size in first[2:]))]

    def twin(self, first: Array, second: Array) -> list[Array]:
        reach, patch = self.max_displacement, (self.kernel_size, self.kernel_size)
        first, second = (np.pad(one, [(0, 0)] * 2 + [(self.pad_size,) * 2] * 2) for one in (first, second))

        def shifted(maps: Array, down: int, across: int) -> Array:
            height, width = maps.shape[2:]
            return maps[:, :, reach + down : height - reach + down, reach + across : width - reach + across]

        costs = []
        for down, across in itertools.product(self._shifts(), repeat=2):
            products = np.einsum("nchw,nchw->nhw", shifted(first, 0, 0), shifted(second, down, across))
            patches = sliding_window_view(products, patch, (1, 2))[:, :: self.stride1, :: self.stride1]
            costs.append(patches.mean((3, 4)) / first.shape[1])
        return [np.stack(costs, 1)]

    def _shifts(self) -> range:
        farthest = self.max_displacement // self.stride2 * self.stride2
        return range(-farthest, farthest + 1, self.stride2)
