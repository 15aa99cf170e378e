"""`gridsight build`."""

from contextlib import closing
from pathlib import Path
from typing import Any, Dict, List, Optional

import numpy as np
import typer

from gridsight.analytics.evaluation import Truth, match
from gridsight.cli.options import with_model_options
from gridsight.cli.report import JSON_OPTION, show
from gridsight.core.errors import InputError, SettingsError
from gridsight.core.files import write_atomically
from gridsight.engines.model import choose_backend
from gridsight.engines.model_file import ModelFile, open_model
from gridsight.engines.trt.backend import Target, open_engine, real_precision
from gridsight.media.photos import photos_in
from gridsight.pipeline.detector import Detector
from gridsight.settings.model import ModelSettings
from gridsight.settings.service import ServiceSettings


@with_model_options
def build(
    settings: ServiceSettings,
    output: Optional[Path] = typer.Option(None, "--output", "-o", help="Also save the engine here."),
    photos: Optional[Path] = typer.Option(None, help="Compare with FP32 on this folder; by default --calibration."),
    as_json: bool = JSON_OPTION,
) -> None:
    """Build and cache the TensorRT engines now, and show where their layers run."""
    if output and len(settings.models) > 1:
        raise SettingsError("--output takes the engine of one model; give it a 'name', and pass that as --model")
    if photos and not photos_in(photos):
        raise InputError(f"{photos} holds no photos")
    # All are read first, so that a slip in the last does not show after minutes of building.
    opened = [(given, open_model(given)) for given in settings.models]
    wanted = [(given, model) for given, model in opened if given.cascade or not _why_not_built(model)]
    first = opened[0][1]
    if not wanted or (output and _why_not_built(first)):
        reasons = "; ".join(_why_not_built(model) for _, model in opened)
        raise SettingsError(f"{reasons}; build needs an ONNX file or a Caffe model, and the tensorrt backend")
    if output and (len(first.settings.device) > 1 or (output.exists() and output.samefile(first.path))):
        raise SettingsError("--output takes the engine of one device, and must not be the model itself")
    choose_backend("tensorrt")
    reports = [_build_model(given, model, output, photos) for given, model in wanted]
    show({"models": reports} if len(opened) > 1 else reports[0], as_json, flow=False)


def _why_not_built(model: ModelFile) -> str:
    if model.graph is None:
        return f"{model.path} is an engine already"
    return f"{model.path} has the cpu backend" if model.settings.backend == "cpu" else ""


def _build_model(
    settings: ModelSettings, model: ModelFile, output: Optional[Path], photos: Optional[Path]
) -> Dict[str, Any]:
    devices = [] if _why_not_built(model) else model.settings.device
    report: Dict[str, Any] = {"model": model.path.name, "precision": real_precision(model)}
    report["engines"] = [_build(model, device, output) for device in devices]
    # Loading it as the service does also compiles its kernels, and builds a cascade's second model.
    with Detector(settings) as detector:
        second = detector.model.description.get("cascade")
    if second:
        report["cascade"] = {"model": second["file"], "precision": second["precision"], "devices": second["devices"]}
    photos = photos or model.settings.calibration
    if devices and photos and photos.is_dir():
        report["agreement_with_fp32"] = _agreement(settings, photos_in(photos))
    return report


def _build(model: ModelFile, device: str, output: Optional[Path]) -> Dict[str, Any]:
    target = Target.of(device)
    with target.gpu.current():
        engine, plan = open_engine(model, target)
        with closing(engine):
            layers = engine.layers()
    if output:
        write_atomically(output, plan, mode=0o644)
    report: Dict[str, Any] = {"device": str(target), "bytes": len(plan), "layers": len(layers)}
    if target.dla_core is not None:
        report.update({f"on_{place}": [name for name, where in layers if where == place] for place in ("dla", "gpu")})
    return report


def _agreement(settings: ModelSettings, photos: List[Path]) -> Dict[str, int]:
    """The reference runs on the CPU, which spares a second build."""
    with Detector(settings, backend="tensorrt") as detector:
        ours = detector(photos)
    with Detector(settings, backend="cpu", device="gpu") as detector:
        references = detector(photos)
    truths = [Truth(found.boxes.astype(float), found.class_id, np.zeros(len(found), bool)) for found in references]
    matches = [match(found, truth, [0.5]) for found, truth in zip(ours, truths)]
    return {
        "photos": len(photos),
        "fp32_boxes": sum(map(len, references)),
        "found_too": sum(int(each.right.sum()) for each in matches),
        "extra": sum(int(each.extra.sum()) for each in matches),
    }
