"""The labelled photos of the test data, and how found boxes are counted against them."""

import json

import numpy as np


def plates(data):
    """{photo: true boxes} for the OpenALPR photos."""
    truth = {}
    for label in sorted((data / "images/openalpr_us").glob("*.txt")):
        x, y, width, height = map(float, label.read_text().split("\t")[1:5])
        truth[label.with_suffix(".jpg")] = [[x, y, x + width, y + height]]
    return truth


def people(data):
    """{photo: true boxes} for the COCO photos."""
    folder = data / "images/people"
    records = json.loads((folder / "ground_truth.json").read_text())
    return {folder / name: record["persons"] for name, record in sorted(records.items())}


def iou(box, others):
    others = np.reshape(others, (-1, 4)).astype(float)
    overlap = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(axis=1)
    areas = np.subtract(box[2:], box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1)
    return overlap / np.maximum(areas - overlap, 1e-9)


def count(boxes, truth, min_iou=0.5):
    """(found, extra): each box, best first, takes the free true box that it overlaps most."""
    free = list(truth)
    for box in boxes:
        overlaps = iou(box, free)
        if free and overlaps.max() >= min_iou:
            free.pop(overlaps.argmax())
    found = len(truth) - len(free)
    return np.array([found, len(boxes) - found])
