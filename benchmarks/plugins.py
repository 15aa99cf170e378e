"""Times each custom layer's kernel beside PyTorch's equivalent and the memory bandwidth.

    python benchmarks/plugins.py "$(python -m gridsight.kernels.plugins sm_90)"

It needs PyTorch with CUDA and torchvision, and not gridsight, so the two Pythons may differ. The exit status is 1
if a kernel is slower than PyTorch, if correlation is under twice as fast, or if results disagree.
"""

from __future__ import annotations

import ctypes
import statistics
import struct
import sys
from typing import Any, Callable, Iterator, NamedTuple

import torch
import torch.nn.functional as F
from torchvision import ops

CALLS, ROUNDS = 10, 9


class Tensor(ctypes.Structure):
    _fields_ = [("address", ctypes.c_void_p), ("sizes", ctypes.c_int * 4)]


class Case(NamedTuple):
    title: str
    layer: str
    settings: tuple[int | float, ...]
    """As in the layer's .cuh file."""
    inputs: list[torch.Tensor]
    pytorch: Callable[[], Any]
    target: float = 1


def correlate(first: torch.Tensor, second: torch.Tensor, reach: int, stride: int) -> torch.Tensor:
    """PyTorch has no such operator. This is how PWC-Net's ports without an extension do it."""
    padded, (height, width) = F.pad(second, [reach] * 4), first.shape[2:]
    shifts = range(0, 2 * reach + 1, stride)
    return torch.stack(
        [(first * padded[..., y : y + height, x : x + width]).mean(1) for y in shifts for x in shifts], 1
    )


def cases(dtype: torch.dtype) -> Iterator[Case]:
    def maps(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=dtype)

    wide, window = maps(4, 64, 360, 480), (2, 2, 2, 2, 0, 0, 0, 0)
    pool = lambda: F.max_pool2d(wide, 2, return_indices=True)  # noqa: E731
    yield Case("max pool 2x2, 4x64x360x480", "MaxPoolWithMask", (*window, 1, 1), [wide], pool)
    pooled, indices = pool()
    mask = (indices + torch.arange(256, device="cuda").view(4, 64, 1, 1) * 360 * 480).int()
    yield Case("unpool to the same", "MaxUnpool", window, [pooled, mask], lambda: F.max_unpool2d(pooled, indices, 2))

    # Multiples of 32 are exact in FP16, in which PyTorch takes the boxes.
    features, corners = maps(1, 512, 38, 64), torch.randint(1, 9, (300, 2, 2), device="cuda").cumsum(1).flatten(1)
    boxes = F.pad(corners * 32.0, [1, 0])
    narrow = boxes.to(dtype)
    yield Case(
        "ROI pool 7x7, 300 boxes, 512x38x64",
        "MaxRoiPool",
        (7, 7, 1 / 16),
        [features, boxes],
        lambda: ops.roi_pool(features, narrow, 7, 1 / 16),
    )
    # roi_align samples the middle of each bin: give the kernel the boxes whose corners are those samples.
    inset = (boxes[:, 3:] - boxes[:, 1:3]) / 32
    inner = boxes + torch.cat([boxes[:, :1], inset, -inset], 1)
    yield Case(
        "crop and resize 16x16, the same",
        "CropAndResize",
        (16, 16, 1 / 16, 0, 0.0),
        [features, inner],
        lambda: ops.roi_align(features, narrow, 16, 1 / 16, sampling_ratio=1),
    )

    first, second = maps(8, 32, 129, 257), maps(8, 32, 129, 257)
    identity = F.affine_grid(torch.eye(2, 3, device="cuda").expand(8, 2, 3), list(first.shape), align_corners=True)
    grid = ((identity + torch.randn_like(identity) / 128) * 1024).round() / 1024
    narrow_grid = grid.to(dtype)
    for mode, padding, settings in (("bilinear", "zeros", (0, 0, 1)), ("nearest", "reflection", (1, 2, 1))):
        yield Case(
            f"grid sample, {mode}, {padding}, 8x32x129x257",
            "GridSample",
            settings,
            [first, grid],
            lambda mode=mode, padding=padding: F.grid_sample(first, narrow_grid, mode, padding, align_corners=True),
        )
    title = "correlation 9x9 (PWC-Net), 8x32x129x257"
    yield Case(title, "Correlation", (4, 4, 1, 1, 1), [first, second], lambda: correlate(first, second, 4, 1), 2)
    left, right = maps(4, 256, 48, 64), maps(4, 256, 48, 64)
    title = "correlation 21x21 (FlowNetC), 4x256x48x64"
    yield Case(title, "Correlation", (20, 20, 1, 1, 2), [left, right], lambda: correlate(left, right, 20, 2), 2)


def launcher(library: ctypes.CDLL, case: Case, outputs: list[torch.Tensor]) -> Callable[[], None]:
    sources, results = (
        (Tensor * len(group))(*(Tensor(one.data_ptr(), (*one.shape, 1, 1, 1)[:4]) for one in group))
        for group in (case.inputs, outputs)
    )
    settings = b"".join(struct.pack("f" if isinstance(value, float) else "i", value) for value in case.settings)
    name, in_half = f"Gridsight{case.layer}".encode(), case.inputs[0].dtype == torch.float16

    def launch() -> None:
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        if error := library.gridsight_launch(name, in_half, sources, results, settings, stream):
            raise RuntimeError(f"{case.layer} failed with CUDA error {error}")

    return launch


def microseconds(work: Callable[[], Any]) -> float:
    """The median GPU time of a call. Replaying a CUDA graph leaves Python's share out, for both sides."""
    work()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            work()
    for _ in range(ROUNDS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / CALLS)
    return statistics.median(times)


def main(path: str) -> int:
    library, failed = ctypes.CDLL(path), False
    torch.manual_seed(0)
    source, target = torch.zeros((2, 64 << 20), device="cuda")
    copy_rate = 2 * source.nbytes / microseconds(lambda: torch.neg(source, out=target)) / 1000
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; a plain pass moves {copy_rate:.0f} GB/s\n")
    print("| Layer | Type | Kernel, µs | PyTorch, µs | Ratio | GB/s | Of a plain pass |\n" + "| --- " * 7 + "|")
    for dtype, precision in ((torch.float32, "FP32"), (torch.float16, "FP16")):
        for case in cases(dtype):
            expected = case.pytorch()
            expected, *masks = expected if isinstance(expected, tuple) else (expected,)
            outputs = [torch.empty_like(expected), *(torch.empty_like(mask, dtype=torch.int32) for mask in masks)]
            ours, theirs = microseconds(launcher(library, case, outputs)), microseconds(case.pytorch)
            rate = sum(tensor.nbytes for tensor in (*case.inputs, *outputs)) / ours / 1000
            # In FP16 PyTorch also computes positions in FP16, so only FP32 can be compared.
            agrees = dtype == torch.float16 or torch.allclose(outputs[0], expected, atol=1e-3)
            problem = " DISAGREES" if not agrees else " TOO SLOW" if theirs / ours < case.target else ""
            failed |= bool(problem)
            figures = f"{ours:.0f} | {theirs:.0f} | {theirs / ours:.2f} | {rate:.0f} | {rate / copy_rate:.0%}"
            print(f"| {case.title} | {precision} | {figures} |{problem}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
