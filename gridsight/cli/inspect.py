"""`gridsight inspect`."""

from contextlib import closing
from pathlib import Path
from typing import Any, Dict, Optional

import typer

from gridsight.cli.options import with_model_options
from gridsight.cli.report import JSON_OPTION, show
from gridsight.core.errors import GridsightError
from gridsight.engines.lane import Recipe
from gridsight.engines.model import Model, describe
from gridsight.engines.model_file import onnx_tensors, open_model
from gridsight.settings.configs import is_model_config, read_model_config
from gridsight.settings.model import ModelSettings
from gridsight.settings.resolve import resolve


@with_model_options
def inspect(
    settings: ModelSettings,
    file: Optional[str] = typer.Argument(None, help="A model, an nvinfer config or a TAO spec."),
    as_json: bool = JSON_OPTION,
) -> None:
    """Show a model's tensors, labels and settings, or what a config file was understood to mean."""
    if file is not None:
        key = "config" if is_model_config(Path(file)) else "model"
        settings = ModelSettings.parse({key: file}).over(settings)
    report: Dict[str, Any] = {}
    try:
        if settings.config is None:
            _describe_model(settings, report)
        else:
            _describe_config(settings, settings.config, report)
    finally:
        if report:  # as far as it got
            show(report, as_json)


def _describe_config(settings: ModelSettings, path: Path, report: Dict[str, Any]) -> None:
    config = read_model_config(path)
    report["understood"] = config.model_dump(mode="json", exclude_unset=True)
    try:
        # Without the path, so that the file is not read, and warned of, again.
        _describe_model(resolve(settings, config).model_copy(update={"config": None}), report)
    except GridsightError as error:
        # A config is worth reading without its model, but a model that is there must fit it.
        model = Path(config.model or "")
        if settings.model or (model.is_file() and model.suffix.lower() == ".onnx"):
            raise
        report["model_not_read"] = str(error)


def _describe_model(settings: ModelSettings, report: Dict[str, Any]) -> None:
    file = open_model(settings)
    if file.graph is None:  # only TensorRT can read an engine
        with closing(Model(settings)) as model:
            report.update(model.description)
        return
    tensors = onnx_tensors(file.graph)
    try:
        report.update(describe(file, Recipe.of(file, tensors)))
    except GridsightError:
        report.update(file=file.path.name, tensors=[{**t._asdict(), "shape": list(t.shape)} for t in tensors])
        raise
