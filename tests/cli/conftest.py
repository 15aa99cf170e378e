import logging
import sys
from types import SimpleNamespace

import pytest

from gridsight.cli import main


@pytest.fixture
def gridsight(monkeypatch, capsys, caplog, tmp_path):
    """Runs the program in this process, in an empty folder: a process for each case would take a second."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRIDSIGHT_BACKEND", "cpu")
    caplog.set_level(logging.INFO, "gridsight")

    def run(*arguments):
        caplog.clear()
        monkeypatch.setattr(sys, "argv", ["gridsight", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=ended.value.code, out=out, err=err + caplog.text)

    return run
