"""Finding and running outside programs."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parent.parent


def find_program(name):
    variable = f"GRIDSIGHT_{name.upper().replace('-', '_')}"
    return os.environ.get(variable) or shutil.which(name) or pytest.skip(f"needs {name} on PATH, or {variable}")


def attempt(*command, **options):
    words = [*map(str, command)]
    return subprocess.run(words, capture_output=True, encoding="utf-8", stdin=subprocess.DEVNULL, **options)


def run(*command, **options):
    """What it prints. It must succeed."""
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def running(command, log_path, **options):
    with log_path.open("wb") as log:
        process = subprocess.Popen([*map(str, command)], stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(20)
        finally:
            process.kill()
