"""What every row of the benchmark is given."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Dict, Sequence

import cv2
import numpy as np

from benchmarks.rivals import Found
from gridsight import Detector, open_video
from tests.truth import count

Rows = Dict[str, Dict[str, Any]]
"""Figures by the name of what was measured."""

MODELS = {"peoplenet": "peoplenet/peoplenet_derived.onnx", "lpdnet": "lpdnet/LPDNet_usa_pruned_tao5.onnx"}
_SURE = 0.5


@dataclass(frozen=True)
class Bench:
    data: Path
    model_name: str
    backend: str
    seconds: float
    cameras: Sequence[int]

    @property
    def model(self) -> Path:
        return self.data / "models" / MODELS[self.model_name]

    @property
    def clip(self) -> Path:
        return self.data / "clips/Retail02_short.mp4"

    @property
    def options(self) -> list[str]:
        return ["--model", str(self.model), "--backend", self.backend]

    def detector(self, **options: Any) -> Detector:
        return Detector(self.model, backend=self.backend, **options)

    @cached_property
    def jpegs(self) -> list[bytes]:
        """Sixteen 1080p pictures, at quality 90, of what the model looks for."""
        if self.model_name == "peoplenet":
            with open_video(self.clip, decoder="software") as video:
                pictures = [frame.to_bgr() for frame in islice(video, 0, 160, 10)]
        else:
            photos = sorted((self.data / "images/openalpr_us").glob("wts-lg-*.jpg"))[:16]
            pictures = [cv2.resize(cv2.imread(str(photo)), (1920, 1080)) for photo in photos]
        return [cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes() for picture in pictures]

    @cached_property
    def _reference(self) -> list[Found]:
        with self.detector() as detector:
            return [found.to_dict()["detections"] for found in detector(self.jpegs)]

    def agreement(self, results: Sequence[Found]) -> float:
        """The share of the sure boxes, either side's, that the other side has too. Too low a share ends the run."""
        matched = total = 0
        for pair in zip(self._reference, results):
            for ours, theirs in (pair, pair[::-1]):
                sure = [each["box"] for each in ours if each["confidence"] >= _SURE]
                matched += count(np.array([each["box"] for each in theirs]), sure)[0]
                total += len(sure)
        if not total or matched < 0.9 * total:
            raise RuntimeError(f"the contestants do not find the same objects: {matched} of {total} agree")
        return round(float(matched / total), 3)
