"""Two other ways from a JPEG to boxes, both on the stock engine."""

from __future__ import annotations

import io
from typing import Any, List, Sequence, Tuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks.stock import StockEngine, StockSession

Size = Tuple[int, int]
Found = List[dict]
"""As gridsight's JSON: class_id, confidence and box."""


def _candidates(coverage: NDArray[Any], values: NDArray[Any], threshold: float) -> tuple[NDArray[Any], NDArray[Any]]:
    row, column = np.nonzero(coverage > threshold)
    centers = np.stack([column, row, column, row], axis=1) * 16 + 0.5
    return centers + values[:, row, column].T * (-35, -35, 35, 35), coverage[row, column]


def _iou(boxes: NDArray[Any]) -> NDArray[Any]:
    x1, y1, x2, y2 = boxes.T
    width = np.minimum(x2[:, None], x2) - np.maximum(x1[:, None], x1)
    height = np.minimum(y2[:, None], y2) - np.maximum(y1[:, None], y1)
    overlap, area = width.clip(0) * height.clip(0), (x2 - x1) * (y2 - y1)
    return overlap / (area[:, None] + area - overlap + 0.01)


def tao_style(network: StockEngine | StockSession, jpegs: Sequence[bytes]) -> list[Found]:
    """One batch as TAO Deploy works: Pillow's Lanczos, the engine, then scikit-learn's DBSCAN."""
    size, source_sizes = (network.layout.width, network.layout.height), []
    for jpeg, planes in zip(jpegs, network.input):
        image = Image.open(io.BytesIO(jpeg)).convert("RGB")
        planes[:] = np.asarray(image.resize(size, Image.Resampling.LANCZOS), np.float32).transpose(2, 0, 1) / 255
        source_sizes.append(image.size)
    return [_dbscan(*picture, size) for picture in zip(*network.run(), source_sizes)]


def _dbscan(coverage: NDArray[Any], values: NDArray[Any], source_size: Size, size: Size) -> Found:
    from sklearn.cluster import DBSCAN

    found = []
    for class_id in range(len(coverage)):
        boxes, scores = _candidates(coverage[class_id], values[4 * class_id : 4 * class_id + 4], 0.005)
        if len(scores):
            dbscan = DBSCAN(eps=0.3, min_samples=1, metric="precomputed")
            labels = dbscan.fit_predict((1 - _iou(boxes)).clip(0), sample_weight=scores)
            for members in (labels == label for label in range(labels.max() + 1)):
                box = np.average(boxes[members], axis=0, weights=scores[members])
                if scores[members].sum() >= 0.9 and box[3] - box[1] > 4:
                    box = box.clip(0, size * 2) * (source_size * 2) / (size * 2)
                    found.append({"class_id": class_id, "confidence": scores[members].max(), "box": box.tolist()})
    return found


def tuned(network: StockEngine | StockSession, jpeg: bytes) -> Found:
    """OpenCV's decoder, at half size where that loses next to nothing."""
    size = Image.open(io.BytesIO(jpeg)).size
    halve = size[0] >= 1.9 * network.layout.width and size[1] >= 1.9 * network.layout.height
    picture = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_REDUCED_COLOR_2 if halve else cv2.IMREAD_COLOR)
    return tuned_on_pixels(network, picture, size)


def tuned_on_pixels(network: StockEngine | StockSession, bgr: NDArray[Any], source_size: Size) -> Found:
    """OpenCV's resize straight into the engine's pinned input, then NumPy NMS."""
    size = network.layout.width, network.layout.height
    for plane, channel in zip(network.input[0], cv2.split(cv2.resize(bgr, size))[::-1]):
        cv2.addWeighted(channel, 1 / 255, channel, 0, 0, plane, cv2.CV_32F)
    (coverage,), (values,) = network.run()
    found = []
    for class_id in range(len(coverage)):
        boxes, scores = _candidates(coverage[class_id], values[4 * class_id : 4 * class_id + 4], 0.2)
        if len(scores):
            order = np.argsort(-scores)
            boxes, scores = boxes[order], scores[order]
            apart, free, kept = _iou(boxes) <= 0.5, np.ones(len(boxes), bool), []
            while free.any():
                kept.append(free.argmax())
                free &= apart[kept[-1]]
                free[kept[-1]] = False
            boxes = boxes[kept].clip(0, size * 2) * (source_size * 2) / (size * 2)
            rows = zip(scores[kept].tolist(), boxes.tolist())
            found += [{"class_id": class_id, "confidence": score, "box": box} for score, box in rows]
    return found
