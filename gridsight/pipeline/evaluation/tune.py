"""Tries many clusterings on one run of the network, and writes the best as a settings file."""

from __future__ import annotations

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import numpy as np
import yaml

from gridsight.analytics.evaluation import count_true
from gridsight.analytics.tiles import merge_tiles
from gridsight.analytics.tuning import CANDIDATES, Choice, choose
from gridsight.core.detections import Detections
from gridsight.core.errors import InputError, SettingsError
from gridsight.core.files import write_atomically
from gridsight.core.job import Job
from gridsight.engines.lane import Recipe
from gridsight.engines.results import ResultMaker
from gridsight.kernels.cluster import cluster
from gridsight.kernels.grid import Method
from gridsight.kernels.preprocess import preprocess
from gridsight.media.photos import Photo
from gridsight.pipeline.detector import Detector
from gridsight.pipeline.evaluation.exam import Answer, Exam
from gridsight.settings.model import ModelSettings

log = logging.getLogger(__name__)

_FEWEST_PHOTOS = 10
_SHARE_LEFT_OUT = 1 / 3


class Tuning(NamedTuple):
    rules: dict[int, dict[str, Any]]
    """What to change, by class id."""
    photos_used: int
    before: list[Answer]
    after: list[Answer]
    """Like `before`, on the photos that were left out."""


def tune(detector: Detector, exam: Exam, min_iou: float) -> Tuning:
    model = detector.model
    if max(exam.scored) >= len(model.labels):
        raise SettingsError("--tune cannot tune a cascade's second model; tune that one alone, on labelled crops")
    _check_enough(len(exam.photos))
    photos = _try_candidates(detector, exam)
    _check_enough(len(photos))
    # Seeded, so that the same data gives the same file.
    places = np.random.RandomState(0).permutation(len(photos)) / len(photos)
    used = [answers for answers, place in zip(photos, places) if place >= _SHARE_LEFT_OUT]
    left_out = [answers for answers, place in zip(photos, places) if place < _SHARE_LEFT_OUT]

    truths = [answers[0].truth for answers in used]
    found = [[answers[index].found for answers in used] for index in range(len(CANDIDATES))]
    choices = {}
    for class_id in exam.scored:
        choice = choose(found, truths, class_id, min_iou)
        if choice.f1:
            choices[class_id] = choice
        else:
            label, wanted = model.labels[class_id], count_true(truths, class_id)
            log.warning("'%s' is left as it is: no setting finds any of its %d true boxes", label, wanted)
    rules = {
        class_id: {
            # Stated, since a config's floor would otherwise follow the threshold down.
            "coverage_threshold": model.recipe.rules[class_id].coverage_threshold,
            **CANDIDATES[choice.candidate],
            "threshold": choice.threshold,
        }
        for class_id, choice in choices.items()
    }
    before = [answers[-1] for answers in left_out]
    return Tuning(rules, len(used), before, [_as_chosen(answers, choices) for answers in left_out])


def write_settings(path: Path, settings: ModelSettings, tuning: Tuning, labels: Sequence[str]) -> None:
    """`settings` as the user gave them, so that a model's name and its config stay what they were."""
    tuned = ModelSettings.parse({"classes": {labels[class_id]: rules for class_id, rules in tuning.rules.items()}})
    values = tuned.over(settings).model_dump(mode="json", exclude_unset=True)
    # The file's relative paths would be taken from its own folder.
    values.update({key: str(value.absolute()) for key, value in settings if isinstance(value, Path)})
    if settings.plugins:
        values["plugins"] = [str(plugin.absolute()) for plugin in settings.plugins]
    if settings.model and Path(settings.model).is_file():
        values["model"] = str(Path(settings.model).absolute())
    text = yaml.safe_dump({"version": 1, "models": [values]}, sort_keys=False, allow_unicode=True)
    write_atomically(path, text.encode(), mode=0o644)


def _check_enough(count: int) -> None:
    if count < _FEWEST_PHOTOS:
        raise InputError(f"tuning needs at least {_FEWEST_PHOTOS} readable photos, and there are {count}")


def _try_candidates(detector: Detector, exam: Exam) -> list[list[Answer]]:
    """For each photo, an answer for each candidate and, last, for the settings in force."""
    model = detector.model
    recipes = [_changed(model.recipe, changes, exam.scored) for changes in (*CANDIDATES, {})]
    # No candidate changes the filters that come after clustering.
    make_results = ResultMaker(model.recipe)

    def find(jobs: list[Job]) -> list[list[Detections]]:
        grids = model.infer(preprocess([model.as_seen(job) for job in jobs], model.recipe.input))
        return [make_results(cluster(*grids, each.grid, each.methods, [None] * len(jobs)), jobs) for each in recipes]

    def run(path: Path) -> list[Detections]:
        frame = detector.decode(Photo.read(path))
        if not model.settings.tiles:
            return [whole for (whole,) in find([Job(frame)])]
        tiles = detector.finder.tiles_of(frame)
        return [merge_tiles(parts, tiles) for parts in find([Job(frame, crop=tile) for tile in tiles])]

    with ThreadPoolExecutor(model.lane_count, thread_name_prefix="tuner") as pool:
        futures = [pool.submit(run, photo.path) for photo in exam.photos]
        try:
            return exam.collect(futures, lambda future: future.result())
        finally:
            for future in futures:
                future.cancel()


def _changed(recipe: Recipe, changes: dict[str, Any], scored: list[int]) -> Recipe:
    rules = [
        rules.model_copy(update=changes if class_id in scored else {"enabled": False})
        for class_id, rules in enumerate(recipe.rules)
    ]
    return replace(recipe, rules=rules, methods=[Method.of(class_rules) for class_rules in rules])


def _as_chosen(answers: list[Answer], choices: dict[int, Choice]) -> Answer:
    untuned = answers[-1].found
    parts = [untuned[~np.isin(untuned.class_id, list(choices))]]
    for class_id, choice in choices.items():
        found = answers[choice.candidate].found
        parts.append(found[(found.class_id == class_id) & (found.confidence >= np.float32(choice.threshold))])
    names = ("boxes", "confidence", "class_id")
    columns: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    merged = replace(untuned, **columns)
    return answers[-1]._replace(found=merged[np.argsort(-merged.confidence, kind="stable")])
