"""Makes training batches from photos that stay on the GPU. No step waits for a value to reach the host."""

from __future__ import annotations

import math
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Sequence

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tools.training.dataset import Example
from tools.training.onnx_file import BOX_OFFSET, STRIDE
from tools.training.signs import with_signs

CROP = 512
_STORED = 640
_TILES = 4
_LEAST_VISIBLE, _LEAST_SIDE = 0.3, 4


class Batch(NamedTuple):
    pixels: Tensor
    """(batch, 3, CROP, CROP), within 0..1."""
    boxes: Tensor
    """(batch, slots, 4); the next three are (batch, slots)."""
    class_id: Tensor
    wanted: Tensor
    ignored: Tensor
    """Crowds, and what is too small or too cut off to count either way."""
    labelled: Tensor
    """(batch, classes, cells): where the photo under a cell is labelled for a class."""


def _stored(example: Example) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The photo within the stored size, the same with signs, and its boxes."""
    pixels, shrink = example.read(), min(_STORED / max(example.size), 1)
    size = [max(round(side * shrink), 1) for side in example.size]
    pixels, boxes = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), example.boxes * shrink
    return pixels, with_signs(pixels, boxes, random.Random(example.path.name)), boxes


class Augmenter:
    def __init__(self, examples: Sequence[Example], device: torch.device) -> None:
        self._device = device
        count, slots = len(examples), max(len(example.boxes) for example in examples)
        self._photos = torch.zeros(count, 2, _STORED, _STORED, 3, dtype=torch.uint8, device=device)
        sizes, boxes = np.zeros((count, 2), np.float32), np.zeros((count, slots, 4), np.float32)
        class_id, crowd = np.zeros((count, slots), np.int64), np.zeros((count, slots), bool)
        with ThreadPoolExecutor() as pool:
            for index, (plain, signed, own) in enumerate(pool.map(_stored, examples)):
                height, width = plain.shape[:2]
                self._photos[index, :, :height, :width] = self._upload(np.stack([plain, signed]))
                sizes[index], boxes[index, : len(own)] = (width, height), own
                class_id[index, : len(own)], crowd[index, : len(own)] = examples[index].class_id, examples[index].crowd
        self._sizes, self._boxes = self._upload(sizes), self._upload(boxes)
        self._class_id, self._crowd = self._upload(class_id), self._upload(crowd)
        self._counts = self._upload(np.array([len(example.boxes) for example in examples]))
        self._labelled = self._upload(np.stack([example.labelled for example in examples]))
        # Busy photos teach more, and come up more often.
        odds = (self._counts + 1).sqrt()
        self._cumulative_odds = (odds.cumsum(0) / odds.sum())[:-1]
        self._after_split = self._upload(np.array([[0, 0], [1, 0], [0, 1], [1, 1]], bool))

    def batch(self, size: int, mosaic_share: float) -> Batch:
        """Each crop is a mosaic of four tiles; in a plain crop the first tile takes all the room."""
        photo = torch.searchsorted(self._cumulative_odds, self._uniform(0, 1, size, _TILES))
        mosaic = self._chance(mosaic_share, size, 1, 1)
        split = torch.where(mosaic, (self._uniform(0.25, 0.75, size, 1, 2) * CROP).round(), CROP)
        low, high = torch.where(self._after_split, split, 0), torch.where(self._after_split, CROP, split)
        zoom, angle, shift = self._placement(photo, mosaic, low, high)

        pixels = self._render(photo, split[:, 0], zoom, angle, shift)
        whole = self._move_boxes(self._boxes[photo], zoom[:, :, None], angle[:, :, None], shift[:, :, None])
        boxes = whole.clamp(low.repeat(1, 1, 2)[:, :, None], high.repeat(1, 1, 2)[:, :, None])
        sides = boxes[..., 2:] - boxes[..., :2]
        visible = area(boxes[..., :2], boxes[..., 2:]) / area(whole[..., :2], whole[..., 2:]).clamp(min=1e-6)
        wanted = (visible >= _LEAST_VISIBLE) & (sides.amin(-1) >= _LEAST_SIDE) & ~self._crowd[photo]
        ignored = (visible > 0.02) & ~wanted

        after = torch.arange(0, CROP, STRIDE, device=self._device) + BOX_OFFSET >= split[:, 0, :, None]
        tile = (after[:, 0, None, :].long() + 2 * after[:, 1, :, None].long()).flatten(1)
        labelled = self._labelled[photo.gather(1, tile)].transpose(1, 2)
        slots = (values.flatten(1, 2) for values in (boxes, self._class_id[photo], wanted, ignored))
        return Batch._make([self._degrade(self._recolour(pixels)), *slots, labelled])

    def _placement(self, photo: Tensor, mosaic: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A photo's point lands at `rotate(point * zoom, angle) + shift`."""
        each, size = photo.shape, self._sizes[photo]
        scale = self._factor(0.55, 1.65, *each, 1) * torch.where(mosaic, 0.75, 1.0) * _STORED / size.amax(-1, True)
        aspect = self._factor(0.8, 1.25, *each, 1)
        flip = torch.where(self._chance(0.5, *each, 1), -1.0, 1.0)
        zoom = scale * torch.cat([aspect * flip, 1 / aspect], -1)
        angle = self._uniform(-0.15, 0.15, *each) * self._chance(0.3, *each)

        # A point some way across the photo goes as far across the tile, which fills the tile and shows that point.
        box = self._boxes[photo, (self._uniform(0, 0.999, *each) * self._counts[photo]).long()]
        on_object = self._chance(0.6, *each, 1) & (self._counts[photo] > 0)[..., None]
        across = torch.where(on_object, (box[..., :2] + box[..., 2:]) / 2 / size, self._uniform(0, 1, *each, 2))
        in_tile = torch.where(zoom < 0, 1 - across, across) + self._uniform(-0.12, 0.12, *each, 2)
        return zoom, angle, low + in_tile * (high - low) - _rotate(across * size * zoom, angle)

    def _render(self, photo: Tensor, split: Tensor, zoom: Tensor, angle: Tensor, shift: Tensor) -> Tensor:
        centres = torch.arange(CROP, device=self._device) + 0.5
        zero = torch.zeros_like(centres)
        along, down = torch.stack([centres, zero], -1)[None], torch.stack([zero, centres], -1)[None]
        signed = self._chance(0.4, *photo.shape).long()
        tiles = []
        for tile in range(_TILES):
            back, gain = -angle[:, tile, None], 2 / _STORED / zoom[:, tile, None]
            columns, rows = _rotate(along - shift[:, tile, None], back) * gain - 1, _rotate(down, back) * gain
            source = self._photos[photo[:, tile], signed[:, tile]].permute(0, 3, 1, 2).float()
            tiles.append(functional.grid_sample(source, columns[:, None] + rows[:, :, None], align_corners=False))
        right = centres >= split[:, 0, None, None, None]
        below = centres[:, None] >= split[:, 1, None, None, None]
        return torch.where(below, torch.where(right, tiles[3], tiles[2]), torch.where(right, tiles[1], tiles[0])) / 255

    @staticmethod
    def _move_boxes(boxes: Tensor, zoom: Tensor, angle: Tensor, shift: Tensor) -> Tensor:
        centre = _rotate((boxes[..., :2] + boxes[..., 2:]) / 2 * zoom, angle) + shift
        half = (boxes[..., 2:] - boxes[..., :2]) / 2 * zoom
        # Bounds the turned ellipse within the box: the turned corners would make every box too loose.
        half = torch.hypot(half * angle.cos()[..., None], half.flip(-1) * angle.sin()[..., None])
        return torch.cat([centre - half, centre + half], -1)

    def _recolour(self, pixels: Tensor) -> Tensor:
        each = len(pixels), 1, 1, 1
        reflection = self._uniform(0, 0.25, *each) * self._chance(0.25, *each)
        pixels = pixels.lerp(pixels.roll(1, 0), reflection)
        pixels = torch.where(self._chance(0.1, *each), pixels.flip(1), pixels)
        saturation = self._uniform(0.4, 1.6, *each) * self._chance(0.88, *each)
        pixels = pixels.mean(1, keepdim=True).lerp(pixels, saturation).clamp(0, 1) ** self._factor(0.65, 1.5, *each)
        gain = self._factor(0.55, 1.4, *each) * self._factor(0.9, 1.1, len(pixels), 3, 1, 1)
        return torch.addcmul(self._uniform(-0.08, 0.12, *each), pixels, gain)

    def _degrade(self, pixels: Tensor) -> Tensor:
        each = len(pixels), 1, 1, 1
        blurred = functional.avg_pool2d(pixels, 3, 1, 1, count_include_pad=False)
        pixels = pixels.lerp(blurred, self._uniform(-0.7, 1, *each) * self._chance(0.5, *each))
        noise = self._uniform(0, 0.04, *each) * self._chance(0.3, *each)
        return pixels.addcmul(torch.randn_like(pixels), noise).clamp(0, 1)

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self._device).uniform_(low, high)

    def _factor(self, low: float, high: float, *shape: int) -> Tensor:
        return self._uniform(math.log(low), math.log(high), *shape).exp()

    def _chance(self, share: float, *shape: int) -> Tensor:
        return self._uniform(0, 1, *shape) < share


def area(low: Tensor, high: Tensor) -> Tensor:
    width, height = (high - low).clamp(min=0).unbind(-1)
    return width * height


def _rotate(points: Tensor, angle: Tensor) -> Tensor:
    (x, y), cos, sin = points.unbind(-1), angle.cos(), angle.sin()
    return torch.stack([x * cos - y * sin, x * sin + y * cos], -1)
