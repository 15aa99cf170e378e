"""Which cells answer for which box, and what their mistakes cost.

Each box takes the cells that already predict it best, and their coverage learns how well their boxes fit. So a loose
box gets a low confidence, and loses to a tight one.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from tools.training.augment import Batch, area
from tools.training.onnx_file import BOX_OFFSET, BOX_SCALE, STRIDE

_CELLS_PER_BOX = 9
_COVERAGE_WEIGHT = 1.5
# A box smaller than a cell still reaches those around it.
_LEAST_REACH = 0.75 * STRIDE
_TINY = 1e-30


def detection_loss(logits: Tensor, values: Tensor, batch: Batch) -> Tensor:
    """The coverage loss and the box loss."""
    count, classes, rows, columns = logits.shape
    row, column = torch.meshgrid(*(torch.arange(n, device=logits.device) for n in (rows, columns)), indexing="ij")
    points = torch.stack([column, row], -1).view(-1, 2) * STRIDE + BOX_OFFSET
    reach = values.reshape(count, classes, 4, -1).transpose(2, 3) * BOX_SCALE
    boxes, logits = torch.cat([points - reach[..., :2], points + reach[..., 2:]], -1), logits.flatten(2)
    coverage = logits.sigmoid()
    truth, weight, target, counted = _assign(coverage.detach(), boxes.detach(), points, batch)

    mistakes = functional.binary_cross_entropy_with_logits(logits, target, reduction="none")
    coverage_loss = (mistakes * (coverage - target).square() * counted).sum()

    iou, union = _iou(boxes, truth)
    hull = area(torch.minimum(boxes[..., :2], truth[..., :2]), torch.maximum(boxes[..., 2:], truth[..., 2:]))
    generalised_iou = iou - (hull - union) / hull.clamp(min=1)
    # IoU alone cannot turn round a box that is inside out.
    sides = (truth[..., 2:] - truth[..., :2]).clamp(min=STRIDE).repeat(1, 1, 1, 2)
    distance = ((boxes - truth).abs() / sides).mean(-1)
    box_loss = ((1 - generalised_iou + 0.5 * distance) * weight).sum()
    return torch.stack([_COVERAGE_WEIGHT * coverage_loss, box_loss]) / weight.sum().clamp(min=1)


def _assign(coverage: Tensor, boxes: Tensor, points: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """By picture, class and cell: the true box, its weight, the coverage wanted, and whether that counts."""
    picture = torch.arange(len(boxes), device=boxes.device)[:, None]
    truth = batch.boxes[:, :, None]
    centre, half = (truth[..., :2] + truth[..., 2:]) / 2, (truth[..., 2:] - truth[..., :2]) / 2
    offset = ((points - centre) / half.clamp(min=_LEAST_REACH)).square()
    inside = offset.amax(-1) <= 1

    iou, _ = _iou(boxes[picture, batch.class_id], truth)
    merit = (coverage[picture, batch.class_id] + 1e-4).sqrt() * (iou + 0.01) ** 4 * (-offset.sum(-1)).exp()
    merit = merit * (inside & batch.wanted[..., None])
    chosen = (merit > 0) & (merit >= merit.topk(_CELLS_PER_BOX).values[..., -1:])

    # A cell that two boxes of one class chose goes to the one that it fits better.
    of_class = (batch.class_id[:, None] == torch.arange(boxes.shape[1], device=boxes.device)[:, None])[..., None]
    fit, slot = torch.where(of_class & chosen[:, None], iou[:, None], -1).max(2)
    positive = fit >= 0
    chosen &= slot[picture, batch.class_id] == torch.arange(merit.shape[1], device=boxes.device)[:, None]
    merit = merit * chosen
    share = merit / merit.amax(-1, keepdim=True).clamp(min=_TINY)
    weight = share.sqrt().gather(1, slot) * positive
    target = weight * (iou * chosen).amax(-1, keepdim=True).expand_as(iou).gather(1, slot)

    ignored = (of_class & (inside & batch.ignored[..., None])[:, None]).any(2)
    return batch.boxes[picture[..., None], slot], weight, target, positive | (batch.labelled & ~ignored)


def _iou(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Intersection over union, and the union."""
    shared = area(torch.maximum(a[..., :2], b[..., :2]), torch.minimum(a[..., 2:], b[..., 2:]))
    union = area(a[..., :2], a[..., 2:]) + area(b[..., :2], b[..., 2:]) - shared
    return shared / union.clamp(min=1), union
