"""Labelled photos in a model's terms, and the model's answers to them."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Iterable, Mapping, NamedTuple, Sequence, TypeVar

import numpy as np

from gridsight.analytics.evaluation import Truth
from gridsight.core.detections import Detections
from gridsight.core.errors import InputError, SettingsError
from gridsight.media.datasets.dataset import Dataset, LabelledPhoto
from gridsight.pipeline.detector import Detector

log = logging.getLogger(__name__)
T = TypeVar("T")


class Answer(NamedTuple):
    path: Path
    truth: Truth
    found: Detections


@dataclass
class Exam:
    photos: list[LabelledPhoto]
    class_ids: dict[str, int]
    """The model's class for each of the data's labels that has one."""
    failures: dict[Path, str] = field(default_factory=dict)

    @classmethod
    def of(cls, dataset: Dataset, labels: Sequence[str], aliases: Mapping[str, str]) -> Exam:
        """`aliases` gives the model's label for those of the data that are named otherwise."""
        known = {label.casefold(): class_id for class_id, label in enumerate(labels)}
        both = f"the data has {', '.join(dataset.labels) or 'no labels'}; the model has {', '.join(labels)}"
        if len(known) < len(labels):
            raise SettingsError(f"each class needs a label of its own to be scored ({both}); pass --labels")
        renamed = {theirs.casefold(): ours.casefold() for theirs, ours in aliases.items()}
        if renamed.keys() - {label.casefold() for label in dataset.labels} or set(renamed.values()) - known.keys():
            raise SettingsError(f"--alias takes a label of the data, '=' and a label of the model: {both}")
        names = {label: renamed.get(label.casefold(), label.casefold()) for label in dataset.labels}
        class_ids = {label: known[name] for label, name in names.items() if name in known}
        if not class_ids:
            raise SettingsError(f"no label is shared: {both}. Pair them with --alias DATA_LABEL=MODEL_LABEL")
        for side, unpaired in (
            ("model", [label for label in dataset.labels if label not in class_ids]),
            ("data", [label for class_id, label in enumerate(labels) if class_id not in class_ids.values()]),
        ):
            if unpaired:
                log.warning("not scored, as the %s has no such label (see --alias): %s", side, ", ".join(unpaired))
        return cls(dataset.photos, class_ids)

    @property
    def scored(self) -> list[int]:
        """A class that nobody labelled cannot be judged."""
        return sorted(set(self.class_ids.values()))

    def sit(self, detector: Detector) -> list[Answer]:
        """The boxes that serving gives."""
        futures = detector.map(photo.path for photo in self.photos)
        return [answers[0] for answers in self.collect(futures, lambda future: [future.result().detections])]

    def collect(self, work: Iterable[T], finish: Callable[[T], Sequence[Detections]]) -> list[list[Answer]]:
        """`work` has an item for each photo, of which `finish` makes results. A photo that fails is noted."""
        answers = []
        for photo, item in zip(self.photos, work):
            try:
                results = finish(item)
                truth = self._truth(photo, (results[0].width, results[0].height))
            except InputError as error:
                log.error("%s is not scored: %s", photo.path, error)
                self.failures[photo.path] = str(error)
            else:
                answers.append([Answer(photo.path, truth, r[np.isin(r.class_id, self.scored)]) for r in results])
        if not answers:
            raise InputError("none of the photos could be scored")
        return answers

    def _truth(self, photo: LabelledPhoto, size: tuple[int, int]) -> Truth:
        if photo.size not in (None, size):
            raise InputError(f"its labels are for the size {photo.size}, but upright it is {size}")
        rows = [
            (*box.box, class_id, box.crowd)
            for box in photo.boxes
            for class_id in self.scored
            if box.label is None or self.class_ids.get(box.label) == class_id
        ]
        table = np.array(rows, np.float64).reshape(-1, 6)
        return Truth(table[:, :4], table[:, 4].astype(np.int32), table[:, 5].astype(bool))
