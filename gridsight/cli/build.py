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


@with_model_options
def build(
    settings: ModelSettings,
    output: Optional[Path] = typer.Option(None, "--output", "-o", help="Also save the engine here."),
    photos: Optional[Path] = typer.Option(None, help="Compare with FP32 on this folder; by default --calibration."),
    as_json: bool = JSON_OPTION,
) -> None:
    """Build and cache the TensorRT engines now, and show where their layers run."""
    model = open_model(settings)
    if model.graph is None:
        raise SettingsError(f"{model.path} is an engine already; build needs an ONNX file or a Caffe model")
    if output and (len(model.settings.device) > 1 or (output.exists() and output.samefile(model.path))):
        raise SettingsError("--output takes the engine of one device, and must not be the model itself")
    if photos and not photos_in(photos):
        raise InputError(f"{photos} holds no photos")
    choose_backend("tensorrt")
    photos = photos or model.settings.calibration
    report: Dict[str, Any] = {"model": model.path.name, "precision": real_precision(model)}
    report["engines"] = [_build(model, device, output) for device in model.settings.device]
    if settings.cascade:
        # The detector knows what the second model takes over from the first.
        with Detector(settings, backend="tensorrt") as detector:
            second = detector.model.description["cascade"]
        report["cascade"] = {"model": second["file"], "precision": second["precision"], "devices": second["devices"]}
    if photos and photos.is_dir():
        report["agreement_with_fp32"] = _agreement(settings, photos_in(photos))
    show(report, as_json, flow=False)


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
