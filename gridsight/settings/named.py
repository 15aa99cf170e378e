"""NVIDIA's pretrained models, by name."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gridsight.core.files import cache_dir
from gridsight.settings.download import download, is_whole
from gridsight.settings.model import ModelSettings
from gridsight.settings.paths import is_file

_NGC = "https://api.ngc.nvidia.com"


@dataclass(frozen=True)
class Download:
    name: str
    sha256: str | None = None


@dataclass(frozen=True)
class NamedModel:
    name: str
    version: str
    onnx: Download
    calibration: Download | None
    recommended: dict[str, Any]

    @property
    def settings(self) -> ModelSettings:
        return ModelSettings.parse({"name": self.name, **self.recommended})

    def path(self, file: Download) -> Path:
        return cache_dir() / "models" / self.name / self.version / file.name

    def fetch(self, file: Download) -> Path:
        """The file in the cache, downloaded now unless it is there. Damage to the network shows when it is loaded."""
        path = self.path(file)
        if not (is_file(path) if file is self.onnx else is_whole(path)):
            self.download(file)
        return path

    def download(self, file: Download) -> None:
        server = (os.environ.get("GRIDSIGHT_NGC_URL") or _NGC).rstrip("/")
        folder = f"{server}/v2/models/org/nvidia/team/tao/{self.name}/{self.version}"
        card = f"https://catalog.ngc.nvidia.com/orgs/nvidia/teams/tao/models/{self.name}"
        download(f"{folder}/files?redirect=true&path={file.name}", self.path(file), file.sha256, card)


# NVIDIA's DeepStream settings, less their cap of 20 boxes a class, which would miscount a crowd.
_STREET = {"clustering": "deepstream-nms", "nms_iou": 0.5, "threshold": 0.2, "classes": {0: {"threshold": 0.4}}}
_TRAFFIC = {**_STREET, "labels": ["car", "bicycle", "person", "road_sign"]}

NAMED_MODELS = {
    model.name: model
    for model in (
        NamedModel(
            "peoplenet",
            "pruned_quantized_decrypted_v2.3.4",
            Download("resnet34_peoplenet_int8.onnx"),
            Download("resnet34_peoplenet_int8.txt"),
            {**_STREET, "labels": ["person", "bag", "face"]},
        ),
        NamedModel(
            "trafficcamnet",
            "pruned_onnx_v1.0.4",
            Download("resnet18_trafficcamnet_pruned.onnx"),
            Download("resnet18_trafficcamnet_pruned_int8.txt"),
            _TRAFFIC,
        ),
        NamedModel("dashcamnet", "pruned_onnx_v1.0.5", Download("resnet18_dashcamnet_pruned.onnx"), None, _TRAFFIC),
        NamedModel(
            "lpdnet",
            "pruned_v2.3.1",
            Download("LPDNet_usa_pruned_tao5.onnx", "8174ff09e316ec9fcc74ff0947bc73536a6f25a33aae1c52e9effab8a91c7930"),
            Download("usa_cal_10.1.0.bin", "d880b16eb98de83809cdf757eef436e5259fb71030a2adc0da2c32807fb4ecd5"),
            # On whole photos, the default DBSCAN finds more plates than the NMS of NVIDIA's config for crops.
            {"labels": ["plate"]},
        ),
    )
}


def download_again(path: Path) -> bool:
    """For a model that did not load. False unless it is a named model's file in the cache."""
    for model in NAMED_MODELS.values():
        if path == model.path(model.onnx):
            model.download(model.onnx)
            return True
    return False
