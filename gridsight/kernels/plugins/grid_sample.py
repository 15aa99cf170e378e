"""Reads a feature map at the points of a grid, as PyTorch's grid_sample does."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

import numpy as np

from gridsight.kernels.plugins.layer import Array, Kind, Layer, Shape, bilinear, clamp, pixels, require, require_maps


class GridSample(Layer):
    source = Path(__file__).with_suffix(".cuh")
    inputs = (Kind.REAL, Kind.COORDINATES)

    mode: Literal["bilinear", "nearest"] = "bilinear"
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: bool = False

    def shapes(self, *inputs: Shape) -> list[Shape]:
        require_maps(*inputs)
        source, grid = inputs
        require(grid[3] == 2, "the grid must be N x height x width x 2")
        return [(*source[:2], *grid[1:3])]

    def twin(self, source: Array, grid: Array) -> list[Array]:
        rows, columns = self._to_pixels(grid[..., 1], source.shape[2]), self._to_pixels(grid[..., 0], source.shape[3])
        read = pixels if self.mode == "nearest" else bilinear
        return [np.stack([read(planes, y, x) for planes, y, x in zip(source, rows, columns)])]

    def _to_pixels(self, position: Array, size: int) -> Array:
        position = (position + 1) / 2 * (size - 1) if self.align_corners else ((position + 1) * size - 1) / 2
        if self.padding_mode == "reflection":
            low, span = (0, size - 1) if self.align_corners else (-0.5, size)
            phase = np.fmod(np.abs(position - low), 2 * span)
            position = low + np.fmin(phase, 2 * span - phase)
        if self.padding_mode != "zeros":
            position = clamp(position, 0, size - 1)
        return np.rint(clamp(position, -1, size)) if self.mode == "nearest" else position
