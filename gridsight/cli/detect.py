"""`gridsight detect`."""

import logging
import os
import sys
from collections import deque
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Callable, Deque, Iterator, List, Optional, Sequence, Tuple

import typer
from typing_extensions import Annotated

from gridsight.cli.inputs import Input, find_inputs
from gridsight.cli.options import with_model_options
from gridsight.cli.writers import Format, make_writers
from gridsight.core.errors import InputError
from gridsight.pipeline.detector import Detector, Picture, Result
from gridsight.settings.model import ModelSettings

log = logging.getLogger(__name__)


@with_model_options
def detect(
    settings: ModelSettings,
    sources: Annotated[List[str], typer.Argument(metavar="INPUT...", help="Photos, folders, URLs, or - for stdin.")],
    form: Annotated[Format, typer.Option("--format", case_sensitive=False, help="Of the results.")] = Format.jsonl,
    output: Annotated[Optional[Path], typer.Option("--output", "-o", help="A file, or for kitti a folder.")] = None,
    annotate: Annotated[Optional[Path], typer.Option(help="A folder for pictures with boxes, or one's file.")] = None,
) -> None:
    """Find objects in photos."""
    failed = []

    def report(source: str, error: Exception) -> None:
        failed.append(source)
        log.error("%s: %s", source, error)

    inputs = find_inputs(sources, report)
    writers = make_writers(inputs, form, output, annotate)
    try:
        with ExitStack() as stack:
            for writer in writers:
                stack.enter_context(closing(writer))
            for item, result in _results(stack.enter_context(Detector(settings)), inputs, report) if inputs else ():
                for writer in writers:
                    writer.write(item, result)
    except BrokenPipeError:
        # The reader, such as `head`, has what it wants. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if failed:
        raise typer.Exit(1)


def _results(
    detector: Detector, inputs: Sequence[Input], report: Callable[[str, Exception], None]
) -> Iterator[Tuple[Input, Result]]:
    """In order. Batches span inputs, and a bad input is reported and passed over."""
    owners: Deque[Input] = deque()

    def pictures() -> Iterator[Picture]:
        for item in inputs:
            try:
                for picture in item.pictures():
                    owners.append(item)
                    yield picture
            except InputError as error:
                report(item.source, error)

    for future in detector.map(pictures()):
        item = owners.popleft()
        try:
            yield item, future.result()
        except InputError as error:
            report(item.source, error)
