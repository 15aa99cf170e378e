"""Draws captions and signs on photos, so that the network learns that writing alone is not a plate."""

from __future__ import annotations

import random
import string
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

_FONTS = (cv2.FONT_HERSHEY_SIMPLEX, cv2.FONT_HERSHEY_DUPLEX, cv2.FONT_HERSHEY_COMPLEX, cv2.FONT_HERSHEY_TRIPLEX)
_MOST_HIDDEN = 0.1


def with_signs(pixels: NDArray[Any], boxes: NDArray[Any], chance: random.Random) -> NDArray[Any]:
    """A copy with up to three pieces of writing, none of which hides much of a box."""
    drawn, areas = pixels.copy(), (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    for _ in range(chance.randint(1, 3)):
        text, font = _text(chance), chance.choice(_FONTS)
        scale = chance.uniform(0.3, 1.0)
        thickness = chance.randint(1, 1 + round(2 * scale))
        (width, height), _ = cv2.getTextSize(text, font, scale, thickness)
        x, y = chance.randint(0, max(pixels.shape[1] - width, 0)), chance.randint(0, pixels.shape[0])
        margin = chance.randint(2, 2 + height)
        left, top, right, bottom = x - margin, y - height - margin, x + width + margin, y + margin
        hidden = (np.minimum((right, bottom), boxes[:, 2:]) - np.maximum((left, top), boxes[:, :2])).clip(0)
        if (hidden.prod(axis=1) > _MOST_HIDDEN * areas).any():
            continue
        dark, light = [chance.randint(0, 100) for _ in "rgb"], [chance.randint(170, 255) for _ in "rgb"]
        ink, paper = chance.sample([dark, light], 2)
        if chance.random() < 0.5:
            cv2.rectangle(drawn, (left, top), (right, bottom), paper, cv2.FILLED)
        cv2.putText(drawn, text, (x, y), font, scale, ink, thickness, cv2.LINE_AA)
    return drawn


def _text(chance: random.Random) -> str:
    word = "".join(chance.choices(string.ascii_lowercase, k=chance.randint(3, 10)))
    clock = ":".join(f"{chance.randrange(limit):02}" for limit in (24, 60, 60))
    phone = f"{chance.randint(100, 999)}-{chance.randint(1000, 9999)}"
    return chance.choice([word.upper(), word.upper(), word.title(), f"{word}.com", clock, phone])
