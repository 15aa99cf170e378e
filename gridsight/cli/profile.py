"""`gridsight profile`."""

from pathlib import Path
from typing import Dict, Optional

import typer

from gridsight.cli.options import with_model_options
from gridsight.cli.report import JSON_OPTION, show, summary
from gridsight.core.errors import SettingsError
from gridsight.media.photos import Photo
from gridsight.media.sample import sample_jpeg
from gridsight.pipeline import timing
from gridsight.pipeline.detector import Detector
from gridsight.settings.model import ModelSettings


@with_model_options
def profile(
    settings: ModelSettings,
    photo: Optional[Path] = typer.Argument(None, help="By default a 1080p test picture."),
    batch: int = typer.Option(1, min=1, help="Pictures in each run."),
    runs: int = typer.Option(20, min=1),
    as_json: bool = JSON_OPTION,
) -> None:
    """Show the time of each stage, from decoding to JSON, and of each layer, on the first device."""
    data = Photo.read(photo).data if photo else sample_jpeg()
    with Detector(settings) as detector:
        with detector.model.lane() as lane:
            if batch > lane.max_batch:
                raise SettingsError(f"--batch is {batch}, and {lane.device} takes at most {lane.max_batch}")
        stages = timing.stage_seconds(detector, data, batch, runs)
        layers = timing.layer_seconds(detector, data, batch, runs)
        report = summary(detector.model.description)
    slowest_first = dict(sorted(layers.items(), key=lambda layer: -layer[1]))
    show({**report, "batch": batch, "stages_ms": _ms(stages), "layers_ms": _ms(slowest_first)}, as_json, flow=False)


def _ms(seconds: Dict[str, float]) -> Dict[str, float]:
    return {name: round(1000 * value, 4) for name, value in seconds.items()}
