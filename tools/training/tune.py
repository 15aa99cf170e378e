"""Chooses a trained model's input size, clustering and thresholds on the held-out photos, and writes them into it."""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import onnx
from numpy.typing import NDArray

from gridsight.analytics.evaluation import Truth, match
from gridsight.core.detections import Detections
from gridsight.core.errors import GridsightError
from gridsight.core.job import Job
from gridsight.engines.cpu import CpuLane, open_session
from gridsight.engines.lane import Recipe
from gridsight.engines.model_file import onnx_tensors, open_model
from gridsight.engines.results import ResultMaker
from gridsight.kernels.cluster import cluster
from gridsight.kernels.grid import Method
from gridsight.kernels.preprocess import preprocess
from gridsight.media.photos import Photo
from gridsight.settings.model import ClassRules, ModelSettings
from tools.training.dataset import DataError, Dataset, Example, add_data_arguments, read_dataset
from tools.training.onnx_file import set_settings, set_size

_THRESHOLDS = np.arange(20, 81) / 100
_SMOOTHING = 0.04
_MIN_IOU = 0.5
_CLUSTERINGS: list[dict[str, Any]] = [
    *({"clustering": "nms", "nms_iou": iou} for iou in (0.2, 0.3, 0.4, 0.5)),
    *(
        {"clustering": "dbscan", "eps": eps, "coverage_threshold": 0.2, "min_coverage_sum": 0, "min_cluster_height": 0}
        for eps in (0.3, 0.5)
    ),
]


class Choice(NamedTuple):
    """One class's best rules, and what they find."""

    score: float
    rules: dict[str, Any]
    report: str


def _matches(found: Detections, example: Example, class_id: int) -> Iterator[tuple[float, bool]]:
    """Each box's confidence, and whether it is right. A box within a crowd is neither right nor wrong."""
    found = found[found.class_id == class_id]
    truth = Truth(example.boxes.astype(np.float64), example.class_id.astype(np.int32), example.crowd)
    (right,), (extra,), _ = match(found, truth, [_MIN_IOU])
    return zip(found.confidence[right | extra], right[right | extra])


def _choose_threshold(
    results: Sequence[Detections], examples: Sequence[Example], class_id: int, rules: dict[str, Any], beta: float
) -> Choice:
    labelled = [(found, example) for found, example in zip(results, examples) if example.labelled[class_id]]
    total = sum(int(((example.class_id == class_id) & ~example.crowd).sum()) for _, example in labelled)
    if not total:
        raise DataError(f"no held-out photo has a '{results[0].class_names[class_id]}'; add photos of that class")
    confidence, right = np.reshape([m for pair in labelled for m in _matches(*pair, class_id)], (-1, 2)).T
    kept = confidence >= _THRESHOLDS[:, None]
    hits, boxes = kept @ right, kept.sum(axis=1)
    # On few photos the curve is jagged, and its highest spike is luck.
    nearness = np.exp(-0.5 * ((_THRESHOLDS[:, None] - _THRESHOLDS) / _SMOOTHING) ** 2)
    scores = nearness @ ((1 + beta**2) * hits / (beta**2 * total + boxes)) / nearness.sum(axis=1)
    best = int(scores.argmax())
    threshold = float(_THRESHOLDS[best])
    empty = [found for found, example in labelled if class_id not in example.class_id]
    alarms = sum(bool((found.confidence[found.class_id == class_id] >= threshold).any()) for found in empty)
    report = f"{hits[best]:.0f} of {total} found, {boxes[best] - hits[best]:.0f} extra"
    report += f"; a box in {alarms} of {len(empty)} photos with none"
    return Choice(float(scores[best]), {**rules, "threshold": threshold}, report)


def _choose_rules(path: Path, dataset: Dataset, beta: float) -> list[Choice]:
    """By class. The network runs once a photo, and its grids are clustered in each way."""
    model = open_model(ModelSettings(model=str(path)))
    assert model.graph is not None
    recipe = Recipe.of(model, onnx_tensors(model.graph))
    lane, make_results = CpuLane(open_session(model.graph), recipe), ResultMaker(recipe)
    methods = [Method.of(ClassRules.parse({**rules, "threshold": _THRESHOLDS[0]})) for rules in _CLUSTERINGS]
    results: list[list[Detections]] = [[] for _ in methods]
    for example in dataset.held_out:
        jobs = [Job(Photo.read(example.path).decode(), None)]
        grids: tuple[NDArray[Any], NDArray[Any]] = lane.infer(preprocess(jobs, recipe.input))
        for method, found in zip(methods, results):
            found += make_results(cluster(*grids, recipe.grid, [method] * len(dataset.labels), [None]), jobs)
    return [
        max(
            (_choose_threshold(found, dataset.held_out, class_id, r, beta) for found, r in zip(results, _CLUSTERINGS)),
            key=lambda choice: choice.score,
        )
        for class_id in range(len(dataset.labels))
    ]


def tune(path: Path, dataset: Dataset, sizes: Sequence[tuple[int, int]], resizes: Sequence[str], beta: float) -> bytes:
    labels = open_model(ModelSettings(model=str(path))).settings.labels
    if labels != dataset.labels:
        raise DataError(f"{path} has the labels {labels}, but the photos have {dataset.labels}")
    model, candidates = onnx.load(str(path)), []  # not read_onnx, which would double the FP16 weights
    with tempfile.TemporaryDirectory() as folder:
        trial = Path(folder, "model.onnx")
        for (width, height), resize in ((size, resize) for size in sizes for resize in resizes):
            name, settings = f"{width}x{height} {resize}", {"labels": labels, "resize": resize}
            set_size(model, width, height)
            set_settings(model, settings)
            trial.write_bytes(model.SerializeToString())
            choices = dict(zip(dataset.labels, _choose_rules(trial, dataset, beta)))
            score = float(np.mean([choice.score for choice in choices.values()]))
            print(f"{name}: mean score {score:.3f}")
            for label, choice in choices.items():
                print(f"  {label}: {choice.score:.3f}, {choice.report}\n    {choice.rules}", flush=True)
            set_settings(model, {**settings, "classes": {label: choice.rules for label, choice in choices.items()}})
            candidates.append((score, name, model.SerializeToString()))
    _, name, tuned = max(candidates)
    print(f"chose {name}")
    return tuned


def _size(text: str) -> tuple[int, int]:
    sides = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text.lower())
    if not sides or any(int(side) % 32 for side in sides.groups()):
        raise argparse.ArgumentTypeError(f"'{text}' is not WIDTHxHEIGHT in multiples of 32")
    return int(sides[1]), int(sides[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser)
    parser.add_argument("model", type=Path, help="the ONNX file from training")
    parser.add_argument("output", type=Path, help="the ONNX file to write")
    parser.add_argument("--sizes", type=_size, nargs="+", default=[(640, 480), (960, 544)], metavar="WIDTHxHEIGHT")
    parser.add_argument("--resize", nargs="+", choices=["stretch", "letterbox"], default=["stretch", "letterbox"])
    parser.add_argument("--beta", type=float, default=0.8, help="of the F-score; under 1 favours precision")
    options = parser.parse_args()
    if not options.beta > 0:
        parser.error("--beta must be above 0")
    try:
        dataset = read_dataset(options.data, options.part_of)
        options.output.write_bytes(tune(options.model, dataset, options.sizes, options.resize, options.beta))
    except (DataError, GridsightError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
