"""A picture to measure and check with, where the user gives none."""

from __future__ import annotations

import cv2
import numpy as np

from gridsight.core.frame import Pixels


def sample_picture(width: int = 1920, height: int = 1080, seed: int = 0) -> Pixels:
    """Clouds of colour with detail at every scale, so that it compresses about as a photo does."""
    rng = np.random.default_rng(seed)
    picture = np.full((height, width, 3), 128, np.float32)
    for cell, strength in ((256, 40), (32, 14), (4, 5)):
        noise = rng.normal(0, strength, (height // cell + 2, width // cell + 2, 3)).astype(np.float32)
        picture += cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)
    return picture.clip(0, 255).astype(np.uint8)


def sample_jpeg() -> bytes:
    return cv2.imencode(".jpg", sample_picture(), [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()
