"""The strict base of all settings."""

from __future__ import annotations

import difflib
import re
from typing import Any, Mapping

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from typing_extensions import Self

from gridsight.core.errors import SettingsError

_MOST_PROBLEMS = 10


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key).lower(), cls.model_fields, n=1)
                hint = f"did you mean '{close[0]}'?" if close else f"known: {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown key {_shown(str(key))} ({hint})")
        return values

    @classmethod
    def parse(cls, values: Any, origin: str = "settings") -> Self:
        """Validate, with errors that name `origin` and the key. Values are left out: they may be secret."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            errors = error.errors(include_url=False, include_context=False, include_input=False)
            problems = [_problem(each) for each in errors[:_MOST_PROBLEMS]]
            if len(errors) > _MOST_PROBLEMS:
                problems.append(f"and {len(errors) - _MOST_PROBLEMS} more")
            raise SettingsError(f"{origin}: {'; '.join(problems)}") from None
        except RecursionError:
            raise SettingsError(f"{origin}: a value is nested too deeply") from None

    def given(self) -> dict[str, Any]:
        """The keys that were set, as against left at their defaults."""
        return self.model_dump(exclude_unset=True)


def _problem(error: Mapping[str, Any]) -> str:
    # Pydantic's own words for this name a class, which means nothing to one who writes YAML or JSON.
    text = "must be a dictionary, as in {key: value}" if error["type"] == "model_type" else error["msg"]
    return ": ".join(filter(None, [".".join(map(str, error["loc"])), text.replace("Value error, ", "")]))


def _shown(key: str) -> str:
    """In YAML, a missing space makes a value part of its key, and a comma makes a key of a password's end."""
    if re.fullmatch(r"[\w.-]{0,64}", key):
        return f"'{key}'"
    before_value = re.match(r"[\w-]{1,64}[:=\s]", key)
    return f"'{before_value[0]}...'" if before_value else "that is no name; put quotes round a value with a comma"
