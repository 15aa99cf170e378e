"""Pictures to the network's input: the geometry, and the NumPy twin of preprocess.cu."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from gridsight.core.errors import SettingsError
from gridsight.core.frame import Frame, Pixels
from gridsight.core.job import Job, Rect
from gridsight.core.layout import Layout
from gridsight.kernels.lanczos import lanczos
from gridsight.settings.model import Filter, ModelSettings, Resize

_LUMA = [[0.299, 0.587, 0.114]]
# From a copy this much larger than the input, Lanczos makes nearly what it makes from the whole.
_SPARE_DETAIL = 1.9


@dataclass(frozen=True, eq=False)
class InputSpec:
    width: int
    height: int
    resize: Resize
    filter: Filter
    mix: NDArray[np.float32]
    """A row per channel: its weights for R, G, B and 1. Channel order, grey, scale and mean are all in it."""

    @classmethod
    def of(cls, layout: Layout, settings: ModelSettings) -> InputSpec:
        if len(settings.mean) not in (1, layout.channels):
            raise SettingsError(f"mean has {len(settings.mean)} values for {layout.channels} input channel(s)")
        color = np.eye(3) if settings.channel_order == "rgb" else np.eye(3)[::-1]
        weights = color if layout.channels == 3 else np.array(_LUMA)
        mix = np.column_stack([weights, -np.broadcast_to(settings.mean, layout.channels)]) * settings.scale
        return cls(layout.width, layout.height, settings.resize, settings.filter, mix.astype(np.float32))

    def can_use_copy(self, frame: Frame, width: int, height: int) -> bool:
        """Whether a smaller copy of this size may stand in for the frame. The other filters pick its very pixels."""
        target = self.placement(frame.width, frame.height)
        has_detail = min(width / target.width, height / target.height) >= _SPARE_DETAIL
        return self.filter == "lanczos" and has_detail and self.placement(width, height) == target

    def placement(self, width: int, height: int) -> Rect:
        """Where a picture of this size lands in the input. Letterboxes truncate, as DeepStream's do."""
        if self.resize == "stretch":
            return Rect(0, 0, self.width, self.height)
        fitted_width = max(1, min(self.width, self.height * width // height))
        fitted_height = max(1, min(self.height, self.width * height // width))
        if self.resize == "letterbox":
            return Rect(0, 0, fitted_width, fitted_height)
        return Rect((self.width - fitted_width) // 2, (self.height - fitted_height) // 2, fitted_width, fitted_height)


def preprocess(jobs: Sequence[Job], spec: InputSpec) -> NDArray[np.float32]:
    """The batch as N x channels x height x width."""
    batch = np.empty((len(jobs), len(spec.mix), spec.height, spec.width), np.float32)
    for job, planes in zip(jobs, batch):
        crop = job.region
        target = spec.placement(crop.width, crop.height)
        picture = job.frame.to_bgr()[crop.y : crop.y + crop.height, crop.x : crop.x + crop.width]
        blue, green, red = cv2.split(_resize(picture, target.width, target.height, spec.filter))
        for plane, (*weights, bias) in zip(planes, spec.mix):
            plane[:] = bias
            inside = plane[target.y : target.y + target.height, target.x : target.x + target.width]
            for channel, weight in zip((red, green, blue), weights):
                if weight:
                    inside += np.multiply(channel, weight, dtype=np.float32)
    return batch


def _resize(picture: Pixels, width: int, height: int, filter: Filter) -> NDArray[Any]:
    if filter == "lanczos":
        return lanczos(picture, width, height)
    if filter == "bilinear":
        return cv2.resize(picture, (width, height), interpolation=cv2.INTER_LINEAR)
    rows = (2 * np.arange(height) + 1) * picture.shape[0] // (2 * height)
    columns = (2 * np.arange(width) + 1) * picture.shape[1] // (2 * width)
    return np.asarray(picture.take(rows, axis=0).take(columns, axis=1))
