"""The twins against PyTorch, or against the layer's definition written with PyTorch's operators."""

import itertools
import math

import numpy as np
import pytest

from tests.plugins import cases

torch = pytest.importorskip("torch", reason="needs PyTorch")
F = torch.nn.functional
torch.set_num_threads(1)  # with more, the windows of max_unpool2d race for the pixels that they share


def max_pool(layer, source):
    window = layer.kernel_shape, layer.strides, layer.pads[:2], layer.dilations
    values, indices = F.max_pool2d(source, *window, ceil_mode=layer.ceil_mode, return_indices=True)
    return values, indices + plane_starts(source.shape)


def plane_starts(shape):
    return torch.arange(shape[0] * shape[1]).view(*shape[:2], 1, 1) * shape[2] * shape[3]


def unpool(layer, source, mask):
    shape = (*source.shape[:2], cases.HEIGHT, cases.WIDTH)
    return [
        F.max_unpool2d(source, mask - plane_starts(shape), layer.kernel_shape, layer.strides, layer.pads[:2], shape[2:])
    ]


def roi_pool(layer, source, boxes):
    """Adaptive pooling has Fast R-CNN's bins. Outside the map there is nothing, and a bin of nothing gives zero."""
    margin, pieces = 400, []
    padded = F.pad(source, [margin] * 4, value=math.nan).nan_to_num(-1e9, neginf=-1e8)
    for image, *corners in boxes.tolist():
        scaled = [corner * layer.spatial_scale for corner in corners]
        x1, y1, x2, y2 = (margin + int(value + math.copysign(0.5, value)) for value in scaled)
        piece = padded[int(image), :, y1 : max(y1, y2) + 1, x1 : max(x1, x2) + 1]
        pieces.append(F.adaptive_max_pool2d(piece, layer.pooled_shape))
    result = torch.stack(pieces)
    return [result.masked_fill(result == -1e9, 0).masked_fill(result == -1e8, -math.inf)]


def crop_and_resize(layer, source, boxes):
    last = torch.tensor([cases.WIDTH - 1, cases.HEIGHT - 1] * 2, dtype=torch.float64)
    pieces = []
    for box in boxes.double():
        x1, y1, x2, y2 = (box[1:] if layer.normalized else box[1:] * layer.spatial_scale / last) * 2 - 1
        y, x = (
            torch.linspace(low, high, count, dtype=torch.float64) if count > 1 else ((low + high) / 2)[None]
            for low, high, count in zip((y1, x1), (y2, x2), layer.pooled_shape)
        )
        grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
        piece = F.grid_sample(source[int(box[0]), None].double(), grid[None], align_corners=True)[0]
        pieces.append(piece.masked_fill((grid.abs() > 1 + 1e-9).any(-1), layer.extrapolation_value))
    return [torch.stack(pieces)]


def grid_sample(layer, source, grid):
    return [F.grid_sample(source, grid, layer.mode, layer.padding_mode, layer.align_corners)]


def correlation(layer, first, second):
    """FlowNet's definition: the mean product of two patches, at every stride1-th place that has a full border."""
    reach, steps = layer.max_displacement, layer.max_displacement // layer.stride2
    height, width = (size + 2 * layer.pad_size - layer.kernel_size + 1 for size in first.shape[2:])
    first, second = (
        F.unfold(maps, layer.kernel_size, padding=layer.pad_size).unflatten(2, (height, width))
        for maps in (first, second)
    )
    y, x = (
        torch.arange(reach, height - reach, layer.stride1)[:, None],
        torch.arange(reach, width - reach, layer.stride1),
    )
    shifts = itertools.product([step * layer.stride2 for step in range(-steps, steps + 1)], repeat=2)
    return [torch.stack([(first[:, :, y, x] * second[:, :, y + dy, x + dx]).mean(1) for dy, dx in shifts], 1)]


REFERENCES = {
    "MaxPoolWithMask": max_pool,
    "MaxUnpool": unpool,
    "MaxRoiPool": roi_pool,
    "CropAndResize": crop_and_resize,
    "GridSample": grid_sample,
    "Correlation": correlation,
}


@pytest.mark.parametrize("case", cases.CASES, ids=str)
def test_twin_matches_pytorch(case):
    arrays = cases.inputs()
    expected = REFERENCES[case.operator](case.layer, *(torch.from_numpy(arrays[name]) for name in case.inputs))
    for found, wanted in zip(case.expected(arrays), expected):
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found, wanted.numpy(), rtol=0, atol=1e-4)
