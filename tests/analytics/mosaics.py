"""4K pictures of nine OpenALPR photos each."""

import cv2
import numpy as np

from tests.truth import plates

_CELL = np.array([1280, 720])


def mosaics(data):
    """Each with its true boxes. A photo keeps its shape, and is never enlarged."""
    photos = list(plates(data).items())
    for start in range(0, len(photos) - 8, 9):
        picture, truth = np.zeros((2160, 3840, 3), np.uint8), []
        for place, (path, boxes) in enumerate(photos[start : start + 9]):
            photo = cv2.imread(str(path))
            scale = min(1, *(_CELL / photo.shape[1::-1]))
            photo = cv2.resize(photo, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            x, y = _CELL * (place % 3, place // 3)
            picture[y : y + photo.shape[0], x : x + photo.shape[1]] = photo
            truth += (np.multiply(boxes, scale) + np.array([x, y, x, y])).tolist()
        yield picture, truth
