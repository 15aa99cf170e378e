"""Boxes, labels, zones and lines on a picture. Every picture that leaves is made here, so redaction is too."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any, Tuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gridsight.core.detections import Detections
from gridsight.core.frame import Frame, Pixels
from gridsight.core.scene import Scene, Tally
from gridsight.media.fonts import render_text

Color = Tuple[int, int, int]
# Blue, green, red, by class id. All are light enough for black text.
PALETTE: tuple[Color, ...] = (
    (128, 222, 74),
    (36, 191, 251),
    (248, 189, 56),
    (182, 114, 244),
    (250, 139, 167),
    (60, 146, 251),
    (212, 234, 94),
    (113, 113, 248),
)
_REGION_COLOR = (255, 255, 160)
# A hidden box is grown by this share of its size on each side, and keeps this many colours a side.
_REDACTION_MARGIN, _REDACTION_CELLS = 0.2, 3
_LONGEST_LABEL = 40
_JPEG_QUALITY = 85


def draw(frame: Frame, detections: Detections, max_side: int | None = None) -> Pixels:
    """A BGR copy of the upright picture with its boxes. It is scaled down first, so labels stay legible."""
    picture = _own_copy(frame, max_side)
    height, width = picture.shape[:2]
    size = max(12, 9 + min(width + height, 4 * min(width, height)) // 170)
    thickness = max(1, round(size / 8))
    scale = np.tile([width / frame.width, height / frame.height], 2)
    if detections.redacted is not None:
        _hide(picture, detections.redacted * scale)
    if detections.scene:
        _draw_scene(picture, detections.scene, size, thickness)
    corners = np.rint(detections.boxes * scale).clip(0, [width - 1, height - 1] * 2).astype(int).tolist()
    colors = [PALETTE[class_id % len(PALETTE)] for class_id in detections.class_id.tolist()]
    for (left, top, right, bottom), color in zip(corners, colors):
        cv2.rectangle(picture, (left, top), (right, bottom), color, thickness)
    # Labels lie over all boxes, the most confident on top.
    for index, label in reversed(list(enumerate(detections.labels))):
        confidence = detections.confidence[index]
        words = [label, f"{confidence:.0%}"] if confidence else [label]  # a true box, as `eval` draws, has none
        if detections.track_id is not None and detections.track_id[index]:
            words.insert(1, f"#{detections.track_id[index]}")
        tag = np.hstack([_tile(word, size, colors[index]) for word in words])
        _paste(picture, tag, corners[index][0] - thickness // 2, corners[index][1] - len(tag))
    return picture


def annotated_jpeg(frame: Frame, detections: Detections, max_side: int | None = None) -> bytes:
    # JPEG encoders stop a little short of the format's own limit.
    picture = draw(frame, detections, min(max_side or 65_500, 65_500))
    return cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()


def _hide(picture: Pixels, boxes: NDArray[Any]) -> None:
    """Smears a few mean colours over each. An ordinary blur leaves enough to be undone."""
    margins = _REDACTION_MARGIN * (boxes[:, 2:] - boxes[:, :2])
    grown = np.hstack([np.floor(boxes[:, :2] - margins), np.ceil(boxes[:, 2:] + margins)])
    for left, top, right, bottom in grown.clip(0).astype(int).tolist():
        patch = picture[top:bottom, left:right]
        if patch.size:
            means = cv2.resize(patch, (_REDACTION_CELLS, _REDACTION_CELLS), interpolation=cv2.INTER_AREA)
            patch[:] = cv2.resize(means, patch.shape[1::-1])


def _draw_scene(picture: Pixels, scene: Scene, size: int, thickness: int) -> None:
    def outline(region: Tally, *counts: str) -> NDArray[np.int32]:
        points = np.rint(np.multiply(region.points, np.subtract(picture.shape[1::-1], 1))).astype(np.int32)
        cv2.polylines(picture, [points], True, _REGION_COLOR, thickness, cv2.LINE_AA)
        tag = np.hstack([_tile(word, size, _REGION_COLOR) for word in (region.name, *counts)])
        _paste(picture, tag, *points[0].tolist())
        return points

    for zone in scene.zones:
        outline(zone, _by_label(zone, "occupancy"))
    for line in scene.lines:
        start, end = outline(line, f"in {_by_label(line, 'in')}", f"out {_by_label(line, 'out')}")
        along, middle = (end - start) / max(float(np.hypot(*(end - start))), 1), (start + end) // 2
        inwards = middle + np.rint(2 * size * np.array([-along[1], along[0]])).astype(int)
        cv2.arrowedLine(
            picture, middle.tolist(), inwards.tolist(), _REGION_COLOR, thickness, cv2.LINE_AA, tipLength=0.4
        )


def _by_label(region: Tally, counted: str) -> str:
    """A sum would count a person and their face as two."""
    return ", ".join(f"{count} {label}" for label, count in region.counts[counted].items() if count) or "0"


def _own_copy(frame: Frame, max_side: int | None) -> Pixels:
    longest = max(frame.width, frame.height)
    if max_side and longest > max_side:
        # Before the colours are converted, which then costs little.
        width, height = (max(1, round(side * max_side / longest)) for side in (frame.stored_width, frame.stored_height))
        sizes = [(width, height)] + [((width + 1) // 2, (height + 1) // 2)] * 2
        planes = tuple(map(_shrink, frame.host_planes(), sizes))
        frame = replace(frame, pixels=planes, stored_width=width, stored_height=height)
    picture = frame.to_bgr()
    # Only an upright BGR frame gives out its own memory.
    return picture.copy() if frame.format == "bgr" and not frame.rotation else picture


def _shrink(plane: Any, size: tuple[int, int]) -> Pixels:
    # Averaging is quick only by whole factors, so halve, and interpolate the rest.
    while plane.shape[1] >= 2 * size[0] and plane.shape[0] >= 2 * size[1]:
        plane = cv2.resize(plane, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.resize(plane, size))


@lru_cache(maxsize=2048)
def _tile(text: str, size: int, color: Color) -> Pixels:
    line = " ".join(text.split())
    line = line if len(line) <= _LONGEST_LABEL else line[: _LONGEST_LABEL - 3] + "..."
    paper = 1 - np.asarray(render_text(line, size), np.float32) / 255
    return (paper[:, :, None] * color).round().astype(np.uint8)


def _paste(picture: Pixels, tag: Pixels, left: int, top: int) -> None:
    """Moved inside the picture where it would stick out."""
    tag = tag[: picture.shape[0], : picture.shape[1]]
    height, width = tag.shape[:2]
    left, top = max(0, min(left, picture.shape[1] - width)), max(0, min(top, picture.shape[0] - height))
    picture[top : top + height, left : left + width] = tag
