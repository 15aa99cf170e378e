"""All that is done to one picture: its tiles, the model, the cascade's crops, and what must be hidden."""

from __future__ import annotations

import logging
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import Hashable, NamedTuple, Sequence

import numpy as np

from gridsight.analytics.cascade import Cascade
from gridsight.analytics.tiles import lay_tiles, merge_tiles
from gridsight.core.detections import Detections
from gridsight.core.errors import SettingsError
from gridsight.core.frame import Frame
from gridsight.core.job import Job, Rect
from gridsight.engines.model import Model
from gridsight.pipeline.batcher import Batcher
from gridsight.pipeline.futures import gather, then
from gridsight.settings.model import Crops, ModelSettings, class_id_of

log = logging.getLogger(__name__)

# The second model runs where the first does, unless it says otherwise.
_INHERITED = {"backend", "device"}


class Plan(NamedTuple):
    """What a camera may choose for itself."""

    tiles: bool
    redacted_classes: tuple[int, ...]


class Finder:
    """Owns a model and its batcher, and those of its cascade."""

    def __init__(self, settings: ModelSettings) -> None:
        with ExitStack() as resources:
            # Entered first, to close last: the first model's last results still need it.
            second_resources = resources.enter_context(ExitStack())
            self.batcher = _open(settings, resources)
            model = self.batcher.model
            self._settings, self.labels, self._rules = model.settings, model.labels, list(model.recipe.rules)
            self._second: tuple[Cascade, Batcher] | None = None
            if settings.cascade:
                inherited = ModelSettings.parse(settings.model_dump(include=_INHERITED, exclude_unset=True))
                second = _open(settings.cascade.over(inherited), second_resources)
                cascade = Cascade(second.model.settings.crops or Crops(), model.labels, second.model.labels)
                self._second, self.labels = (cascade, second), cascade.labels
                self._rules += second.model.recipe.rules
                model.description["cascade"] = second.model.description
                del model.description["settings"]["cascade"]
            if self._settings.crops:
                log.warning("%s is meant for crops (process-mode=2); used alone, it runs on whole frames", model.name)
            self._plan = self.plan()
            self.is_plain = not (self._second or any(self._plan))
            self._resources = resources.pop_all()

    def plan(self, tiles: bool | None = None, redact: Sequence[str] = ()) -> Plan:
        """`tiles` replaces the model's setting, and `redact` adds to it."""
        names = {self.labels[class_id_of(key, self.labels, "redact")] for key in (*self._settings.redact, *redact)}
        # Both models of a cascade may have a class of one name.
        named = [(class_id, label) for class_id, label in enumerate(self.labels) if label in names]
        for name in names - {label for class_id, label in named if self._rules[class_id].enabled}:
            raise SettingsError(f"redact: the class '{name}' is turned off, so none would be found and hidden")
        return Plan(self._settings.tiles if tiles is None else tiles, tuple(class_id for class_id, _ in named))

    def find(
        self, frame: Frame, threshold: float | None = None, slot: Hashable = None, plan: Plan | None = None
    ) -> Future[Detections]:
        """Returns at once. With a `slot`, a newer frame may cancel the future, from any thread."""
        tiles, redacted = plan or self._plan
        if not (tiles or redacted or self._second):
            return self.batcher.submit(Job(frame, threshold), slot)
        shown = Job(frame, threshold).threshold
        if redacted and threshold is not None:
            # A request's threshold must not uncover what the settings hide.
            threshold = min(threshold, *(rules.threshold for rules in self._rules))
        found = self._in_tiles(frame, threshold, slot) if tiles else self.batcher.submit(Job(frame, threshold), slot)
        if self._second:
            found = then(found, lambda parents: self._in_crops(frame, threshold, slot, parents, redacted))
        return then(found, lambda each: _redacted(each, redacted, shown)) if redacted else found

    def tiles_of(self, frame: Frame) -> Sequence[Rect]:
        layout, settings = self.batcher.model.recipe.layout, self._settings
        size, network = (frame.width, frame.height), (layout.width, layout.height)
        return lay_tiles(size, network, settings.tiles_per_side, settings.tile_overlap)

    def close(self) -> None:
        """Finishes the accepted work."""
        self._resources.close()

    def _in_tiles(self, frame: Frame, threshold: float | None, slot: Hashable) -> Future[Detections]:
        tiles = self.tiles_of(frame)
        parts = self.batcher.submit_all([Job(frame, threshold, tile) for tile in tiles], slot)
        return then(gather(parts), lambda found: merge_tiles(found, tiles))

    def _in_crops(
        self, frame: Frame, threshold: float | None, slot: Hashable, parents: Detections, redacted: Sequence[int]
    ) -> Future[Detections]:
        assert self._second
        cascade, batcher = self._second
        rows, crops, unsearched = cascade.choose(parents)
        if redacted and redacted[-1] >= len(parents.class_names):
            parents = parents.updated(redacted=unsearched)
        finds = batcher.submit_all([Job(frame, threshold, crop) for crop in crops], slot)
        return then(gather(finds), lambda found: cascade.attach(parents, rows, found))


def _open(settings: ModelSettings, resources: ExitStack) -> Batcher:
    model = resources.enter_context(closing(Model(settings)))
    return resources.enter_context(closing(Batcher(model)))


def _redacted(found: Detections, classes: Sequence[int], threshold: float | None) -> Detections:
    boxes = found.boxes[(found.class_id[:, None] == classes).any(axis=1)]
    found = found.updated(redacted=boxes if found.redacted is None else np.concatenate([boxes, found.redacted]))
    return found if threshold is None else found[found.confidence >= threshold]
