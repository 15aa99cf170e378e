"""Trains a DetectNet_v2 on a COCO-format folder for a set time, and exports it as ONNX."""

from __future__ import annotations

import argparse
import copy
import math
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tools.training.augment import Augmenter
from tools.training.dataset import DataError, Dataset, add_data_arguments, read_dataset
from tools.training.export import SIZE, differences, export
from tools.training.loss import detection_loss
from tools.training.network import DetectNet

_BACKBONE = "timm/resnet18.a1_in1k"
_LEARNING_RATE, _WEIGHT_DECAY = 1.2e-3, 0.05
_WARM_UP, _CALM_DOWN = 0.03, 0.88
_REPORT_SECONDS = 10
_COVERAGE_TOLERANCE, _PIXEL_TOLERANCE = 0.02, 2


def train(network: DetectNet, augmenter: Augmenter, batch_size: int, seconds: float) -> DetectNet:
    """Returns a running average of the weights, which does better on new photos than the last step's."""
    groups = [
        {"params": [p for p in network.parameters() if p.ndim > 1], "weight_decay": _WEIGHT_DECAY},
        {"params": [p for p in network.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    average = copy.deepcopy(network)
    averaged, current = ([t for t in n.state_dict().values() if t.is_floating_point()] for n in (average, network))
    device = current[0].device
    steps, reports, elapsed, start = 0, 0, 0.0, 0.0
    while elapsed < seconds:
        progress = elapsed / seconds
        rate = min(progress / _WARM_UP, 0.01 + 0.99 * (1 + math.cos(math.pi * progress)) / 2)
        for group in optimizer.param_groups:
            group["lr"] = _LEARNING_RATE * rate
        batch = augmenter.batch(batch_size, mosaic_share=0.7 if progress < _CALM_DOWN else 0.2)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            features = network.features(batch.pixels.contiguous(memory_format=torch.channels_last))
        # bfloat16 is too coarse for the edges of a large box.
        features = features.float()
        losses = detection_loss(network.coverage(features), network.boxes(features), batch)
        optimizer.zero_grad()
        torch.autograd.backward(losses.sum())
        torch.nn.utils.clip_grad_norm_(network.parameters(), 5)
        optimizer.step()
        steps += 1
        torch._foreach_lerp_(averaged, current, max(10 / (steps + 9), 0.001))

        # The clock starts after the first step, in which cuDNN tries its kernels.
        start = start or time.monotonic()
        elapsed = time.monotonic() - start
        if elapsed >= reports * _REPORT_SECONDS:
            reports += 1
            coverage, boxes = losses.tolist()
            print(f"{elapsed:4.0f} s, step {steps}: coverage loss {coverage:.3f}, box loss {boxes:.3f}", flush=True)
            if not math.isfinite(coverage + boxes):
                sys.exit("training diverged")
    print(f"trained for {steps} steps of {batch_size} crops")
    return average


def _train_checkpoint(options: argparse.Namespace, dataset: Dataset, checkpoint: Path) -> None:
    if options.backbone is None:
        from huggingface_hub import hf_hub_download

        options.backbone = Path(hf_hub_download(_BACKBONE, "model.safetensors"))
    torch.manual_seed(options.seed)
    torch.backends.cudnn.benchmark = True
    device = torch.device(options.device)
    network = DetectNet(len(dataset.labels))
    network.backbone.load_imagenet(options.backbone)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    print(f"{len(dataset.training)} photos to train on, {len(dataset.held_out)} held out", flush=True)
    network = train(network, Augmenter(dataset.training, device), options.batch, options.seconds)
    weights = {name: t.half() if t.ndim > 1 else t for name, t in network.state_dict().items()}
    save_file({name: t.cpu().contiguous() for name, t in weights.items()}, checkpoint)


def _export_checkpoint(checkpoint: Path, dataset: Dataset, path: Path) -> None:
    network = DetectNet(len(dataset.labels))
    network.load_state_dict(load_file(checkpoint))
    model = export(network, dataset.labels)
    path.write_bytes(model.SerializeToString())
    photos = np.stack([cv2.resize(example.read(), SIZE) for example in dataset.held_out[:2]])
    coverage, pixels = differences(model, network, np.ascontiguousarray(photos.transpose(0, 3, 1, 2) / 255, "float32"))
    print(f"{path}: {path.stat().st_size:,} bytes; within {coverage:.4f} coverage and {pixels:.2f} pixels of PyTorch")
    if not (coverage <= _COVERAGE_TOLERANCE and pixels <= _PIXEL_TOLERANCE):
        sys.exit(f"{path} does not match {checkpoint}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser)
    parser.add_argument("output", type=Path, help="a folder for checkpoint.safetensors and model.onnx")
    parser.add_argument("--seconds", type=float, default=160, help="how long to train (default: %(default)s)")
    parser.add_argument("--batch", type=int, default=48, help="crops a step (default: %(default)s)")
    parser.add_argument("--backbone", type=Path, help=f"the safetensors file of {_BACKBONE} (default: download it)")
    parser.add_argument("--device", default="cuda", help="as PyTorch names it (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--export-only", action="store_true", help="export the checkpoint in the output folder")
    options = parser.parse_args()
    checkpoint = options.output / "checkpoint.safetensors"
    if not (0 < options.seconds < math.inf and options.batch > 0):
        parser.error("--seconds and --batch must be above 0")
    if not options.export_only and checkpoint.exists():
        parser.error(f"{checkpoint} exists; choose another output folder")
    if not options.export_only and options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")
    try:
        dataset = read_dataset(options.data, options.part_of)
        options.output.mkdir(parents=True, exist_ok=True)
        if not options.export_only:
            _train_checkpoint(options, dataset, checkpoint)
        _export_checkpoint(checkpoint, dataset, options.output / "model.onnx")
    except (DataError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
