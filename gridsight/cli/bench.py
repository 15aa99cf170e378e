"""`gridsight bench`."""

from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Dict, Optional, Sequence

import typer

from gridsight.cli.options import with_model_options
from gridsight.cli.report import JSON_OPTION, show, summary
from gridsight.core.errors import InputError
from gridsight.media.photos import PHOTO_SUFFIXES, Photo, photos_in
from gridsight.media.sample import sample_jpeg
from gridsight.media.video import open_video
from gridsight.pipeline import timing
from gridsight.pipeline.detector import Detector, Picture
from gridsight.settings.model import ModelSettings

_MOST_PICTURES = 16


@with_model_options
def bench(
    settings: ModelSettings,
    source: Optional[Path] = typer.Argument(None, help="A photo, a folder or a video; else a 1080p test picture."),
    seconds: float = typer.Option(3, min=0, help="For each measurement."),
    as_json: bool = JSON_OPTION,
) -> None:
    """Measure rate and latency on this machine, with and without decoding."""
    with Detector(settings) as detector:
        report = summary(detector.model.description)
        if source is None or source.is_dir() or source.suffix.lower() in PHOTO_SUFFIXES:
            paths = [] if source is None else photos_in(source)[:_MOST_PICTURES] if source.is_dir() else [source]
            photos = [sample_jpeg()] if source is None else [Photo.read(path).data for path in paths]
            if not photos:
                raise InputError(f"{source} holds no photos")
            frames = [Photo(photo).decode() for photo in photos]
            inputs: Dict[str, Sequence[Picture]] = {"photos": photos, "decoded_frames": frames}
        else:
            with closing(open_video(source)) as video:
                frames = list(islice(video, _MOST_PICTURES))
            inputs = {"decoded_frames": frames}
        report["size"] = f"{frames[0].width}x{frames[0].height}"
        for name, pictures in inputs.items():
            report[name] = {
                "per_second": round(timing.rate(detector, pictures, seconds), 1),
                **timing.percentiles_ms(timing.latencies(detector, pictures, seconds)),
            }
    show(report, as_json)
