"""How the commands that measure or describe something print it."""

import json
from typing import Any, Dict, Optional

import typer
import yaml

JSON_OPTION = typer.Option(False, "--json", help="Print JSON instead of YAML.")


def show(report: Dict[str, Any], as_json: bool, flow: Optional[bool] = None) -> None:
    """With `flow` false, even short lists and maps take a line an item."""
    readable = yaml.safe_dump(report, sort_keys=False, default_flow_style=flow, allow_unicode=True, width=110)
    print(json.dumps(report, indent=2) if as_json else readable.rstrip())


def summary(description: Dict[str, Any]) -> Dict[str, Any]:
    """What a measurement depends on, from a model's description."""
    return {key: description[key] for key in ("name", "backend", "precision", "devices", "max_batch")}
