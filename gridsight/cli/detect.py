"""`gridsight detect`."""

import itertools
import logging
import os
import sys
from collections import deque
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Callable, Deque, Generator, Iterable, Iterator, List, Optional, Sequence, Tuple

import typer
from typing_extensions import Annotated

from gridsight.cli import analytics
from gridsight.cli.inputs import Input, find_inputs
from gridsight.cli.options import with_model_options
from gridsight.cli.stdout import reserve_stdout
from gridsight.cli.videos import video_results
from gridsight.cli.writers import EventLines, Format, make_writers
from gridsight.core.errors import InputError, SettingsError
from gridsight.pipeline.analysis import Analysis
from gridsight.pipeline.detector import Detector, Picture, Result
from gridsight.settings.analytics import AnalyticsSettings
from gridsight.settings.model import ModelSettings
from gridsight.settings.service import ServiceSettings

log = logging.getLogger(__name__)


@with_model_options
def detect(
    settings: ServiceSettings,
    sources: Annotated[List[str], typer.Argument(metavar="INPUT", help="Photos, folders, videos, URLs or -.")],
    form: Annotated[Format, typer.Option("--format", case_sensitive=False, help="Of the results.")] = Format.jsonl,
    output: Annotated[Optional[Path], typer.Option("--output", "-o", help="A file, or for kitti a folder.")] = None,
    annotate: Annotated[Optional[Path], typer.Option(help="A folder for pictures with boxes, or one file.")] = None,
    track: analytics.Track = False,
    motion_gate: analytics.MotionGate = False,
    zones: analytics.Zones = None,
    lines: analytics.Lines = None,
    camera: Annotated[
        Optional[str], typer.Option(metavar="ID", help="Work as this camera of --config does.", rich_help_panel="Video")
    ] = None,
    events: Annotated[
        Optional[Path], typer.Option(help="A file for the events, as JSON Lines.", rich_help_panel="Video")
    ] = None,
) -> None:
    """Find objects in photos, videos or a camera."""
    failed = []

    def report(source: str, error: Exception) -> None:
        failed.append(source)
        log.error("%s", error if str(error).startswith(f"{source}: ") else f"{source}: {error}")

    model, video = _as_camera(settings, camera) if camera else (settings.models[0], AnalyticsSettings())
    options = analytics.given_analytics(track, motion_gate, zones, lines)
    video = analytics.overridden(video, options)
    inputs = find_inputs(sources, report)
    if (options.model_fields_set or events) and inputs and not any(item.is_video for item in inputs):
        raise SettingsError("tracks, zones, lines, events and the motion gate need a video, and no input is one")
    if events and not video.needs_tracks:
        raise SettingsError("--events needs --track, --zone or --line")
    event_lines = EventLines(events) if events else None
    writers = make_writers(inputs, form, output, annotate, event_lines)
    reserve_stdout()

    def analysis(detector: Detector, item: Input) -> Analysis:
        fresh = Analysis(detector, video)
        fresh.listen(partial(event_lines.note, item) if event_lines else None)
        return fresh

    try:
        with ExitStack() as stack:
            for writer in writers:
                stack.enter_context(closing(writer))
            if inputs:
                detector = stack.enter_context(Detector(model))
                for item, result in stack.enter_context(closing(_results(detector, inputs, analysis, report))):
                    for writer in writers:
                        writer.write(item, result)
    except BrokenPipeError:
        # The reader, such as `head`, has what it wants. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if failed:
        raise typer.Exit(1)


def _as_camera(settings: ServiceSettings, id: str) -> Tuple[ModelSettings, AnalyticsSettings]:
    """Its tiles and redaction go into the model's settings, so that they hold for photos too."""
    cameras = {camera.id: camera for camera in settings.cameras}
    if id not in cameras:
        raise SettingsError(f"--config has no camera '{id}'; it has: {', '.join(cameras) or 'none'}")
    camera = cameras[id]
    models = [each for each in settings.models if camera.model in (None, each.name or Path(each.model or "").stem)]
    if not models:
        raise SettingsError(f"the camera's model is '{camera.model}'; give one of the models that 'name'")
    model = models[0]
    tiles = model.tiles if camera.tiles is None else camera.tiles
    return model.model_copy(update={"tiles": tiles, "redact": [*model.redact, *camera.redact]}), camera


def _results(
    detector: Detector,
    inputs: Sequence[Input],
    analysis: Callable[[Detector, Input], Analysis],
    report: Callable[[str, Exception], None],
) -> Generator[Tuple[Input, Result], None, None]:
    """In order. A bad input is reported and passed over."""
    for is_video, run in itertools.groupby(inputs, lambda item: item.is_video):
        if not is_video:
            yield from _photo_results(detector, run, report)
            continue
        for item in run:
            try:
                with closing(video_results(analysis(detector, item), str(item.content))) as results:
                    yield from ((item, result) for result in results)
            except InputError as error:
                report(item.source, error)


def _photo_results(
    detector: Detector, inputs: Iterable[Input], report: Callable[[str, Exception], None]
) -> Iterator[Tuple[Input, Result]]:
    """Batches span photos."""
    owners: Deque[Input] = deque()

    def pictures() -> Iterator[Picture]:
        for item in inputs:
            assert callable(item.content)
            try:
                photo = item.content()
            except InputError as error:
                report(item.source, error)
            else:
                owners.append(item)
                yield photo

    for future in detector.map(pictures()):
        item = owners.popleft()
        try:
            yield item, future.result()
        except InputError as error:
            report(item.source, error)
