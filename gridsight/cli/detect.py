"""`gridsight detect`."""

import itertools
import logging
import os
import sys
from collections import deque
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Callable, Deque, Generator, Iterable, Iterator, List, Optional, Sequence, Tuple

import typer
from typing_extensions import Annotated

from gridsight.cli.inputs import Input, find_inputs
from gridsight.cli.options import with_model_options
from gridsight.cli.videos import video_results
from gridsight.cli.writers import Format, make_writers
from gridsight.core.errors import InputError
from gridsight.pipeline.detector import Detector, Picture, Result
from gridsight.settings.model import ModelSettings

log = logging.getLogger(__name__)


@with_model_options
def detect(
    settings: ModelSettings,
    sources: Annotated[List[str], typer.Argument(metavar="INPUT...", help="Photos, folders, videos, URLs or -.")],
    form: Annotated[Format, typer.Option("--format", case_sensitive=False, help="Of the results.")] = Format.jsonl,
    output: Annotated[Optional[Path], typer.Option("--output", "-o", help="A file, or for kitti a folder.")] = None,
    annotate: Annotated[Optional[Path], typer.Option(help="A folder for pictures with boxes, or one file.")] = None,
) -> None:
    """Find objects in photos, videos or a camera."""
    failed = []

    def report(source: str, error: Exception) -> None:
        failed.append(source)
        log.error("%s", error if str(error).startswith(f"{source}: ") else f"{source}: {error}")

    inputs = find_inputs(sources, report)
    writers = make_writers(inputs, form, output, annotate)
    try:
        with ExitStack() as stack:
            for writer in writers:
                stack.enter_context(closing(writer))
            if inputs:
                detector = stack.enter_context(Detector(settings))
                for item, result in stack.enter_context(closing(_results(detector, inputs, report))):
                    for writer in writers:
                        writer.write(item, result)
    except BrokenPipeError:
        # The reader, such as `head`, has what it wants. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if failed:
        raise typer.Exit(1)


def _results(
    detector: Detector, inputs: Sequence[Input], report: Callable[[str, Exception], None]
) -> Generator[Tuple[Input, Result], None, None]:
    """In order. A bad input is reported and passed over."""
    for is_video, run in itertools.groupby(inputs, lambda item: item.is_video):
        if not is_video:
            yield from _photo_results(detector, run, report)
            continue
        for item in run:
            try:
                with closing(video_results(detector, str(item.content))) as results:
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
