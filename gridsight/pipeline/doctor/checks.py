"""A check says what it found, or raises an error that names the remedy."""

from __future__ import annotations

from typing import Callable, Literal, NamedTuple

from gridsight.core.errors import GridsightError

Verdict = Literal["ok", "absent", "failed"]


class Check(NamedTuple):
    name: str
    find: Callable[[], str]
    optional: bool = False
    """gridsight works without it, though slower or with a feature less."""

    def run(self) -> tuple[Verdict, str]:
        try:
            return "ok", self.find()
        except GridsightError as error:
            return "absent" if self.optional else "failed", str(error)
        except Exception as error:  # a broken library must not hide the other findings
            return "failed", f"{type(error).__name__}: {error}"
