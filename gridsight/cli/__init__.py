"""The `gridsight` program: a thin file per command."""

import importlib
import logging
import signal
import sys
from importlib.metadata import version
from typing import Sequence

import typer

from gridsight.core.errors import GridsightError, SettingsError

# Each is a module here, with a function of the same name.
COMMANDS = [
    "serve",
    "detect",
    "inspect",
    "build",
    "profile",
    "bench",
    "doctor",
    "eval",
    "convert",
]

EXIT_FAILED, EXIT_USAGE = 1, 2
_QUIET = "--quiet", "-q"


def _show_version(wanted: bool) -> None:
    if wanted:
        print("gridsight", version("gridsight"))
        raise typer.Exit


def _start(
    quiet: bool = typer.Option(False, *_QUIET, help="Log only warnings and errors."),
    _: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True, help="Show the version."),
) -> None:
    """DetectNet_v2 detection for photos and cameras, on NVIDIA Jetson and x86 GPUs."""
    logging.basicConfig(format="gridsight: %(message)s", level=logging.WARNING)
    logging.getLogger("PyNvVideoCodec").addFilter(lambda record: record.levelno > logging.INFO)  # it sets its own level
    logging.getLogger("gridsight").setLevel(logging.WARNING if quiet else logging.INFO)


def make_app(arguments: Sequence[str]) -> typer.Typer:
    """With only the command that `arguments` name, if they name one: the others' imports would delay its start."""
    first = next((word for word in arguments if word not in _QUIET), "")
    app = typer.Typer(callback=_start, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    for name in [first] if first in COMMANDS else COMMANDS:
        app.command(name)(getattr(importlib.import_module(f"{__name__}.{name}"), name))
    return app


def main() -> None:
    # While they are imported, pydantic can swallow a KeyboardInterrupt, and native modules crash on one.
    usual = signal.signal(signal.SIGINT, signal.SIG_DFL)
    app = make_app(sys.argv[1:])
    signal.signal(signal.SIGINT, usual)
    try:
        app(prog_name="gridsight")
    except (GridsightError, OSError) as error:
        print(f"gridsight: error: {error}", file=sys.stderr)
        sys.exit(EXIT_USAGE if isinstance(error, SettingsError) else EXIT_FAILED)
