"""The options of every command that loads a model."""

import functools
import inspect
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional, Union, get_args

import typer
from typing_extensions import get_type_hints

from gridsight.settings.loader import load_settings
from gridsight.settings.model import Backend, Clustering, Filter, ModelSettings, Precision, Resize
from gridsight.settings.service import ServiceSettings

Command = Callable[..., None]


def _option(name: str, metavar: Optional[str], text: str) -> inspect.Parameter:
    """Taken as text: the settings check it, as they check the file. Without `metavar`, it is a switch."""
    declaration = typer.Option(
        None,
        f"--{name.replace('_', '-')}",
        envvar=f"GRIDSIGHT_{name.upper()}",
        metavar=metavar,
        help=text,
        show_default=False,
        show_envvar=False,
        rich_help_panel="Model",
    )
    kind = Optional[str] if metavar else Optional[bool]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=declaration, annotation=kind)


def _one_of(choices: Any) -> str:
    return ", ".join(get_args(choices)) + "."


_OPTIONS = [
    _option("config", "FILE", "gridsight's YAML settings file."),
    _option("model", "NAME|FILE", "A model's name, an ONNX file or a TensorRT engine."),
    _option("model_config", "FILE", "A DeepStream nvinfer config or a TAO spec."),
    _option("labels", "FILE|A,B", "A label file, or the labels with commas between them."),
    _option("backend", "NAME", _one_of(Backend)),
    _option("precision", "NAME", _one_of(Precision)),
    _option("calibration", "PATH", "For int8: a calibration cache or a folder of photos."),
    _option("device", "LIST", "One or more of gpu, gpu1, dla0, dla1, with commas between them."),
    _option("max_batch", "N", "The most pictures in one batch."),
    _option("threshold", "0..1", "The lowest confidence to report."),
    _option("clustering", "NAME", _one_of(Clustering)),
    _option("resize", "NAME", _one_of(Resize)),
    _option("filter", "NAME", _one_of(Filter)),
    _option("tiles", None, "Also look at overlapping parts of large pictures, for small objects."),
    _option("cascade", "NAME|FILE", "A second model, or its nvinfer config, to run on crops of the first one's boxes."),
    _option("redact", "A,B", "Blur these classes in every picture and video."),
]


def with_model_options(command: Command) -> Command:
    """Replaces the command's parameter `settings` with the shared options, and fills it from them.

    Annotated as `ModelSettings` it gets the first model; as `ServiceSettings`, everything.
    """
    hints = get_type_hints(command, include_extras=True)
    own = [
        parameter.replace(annotation=hints[name])
        for name, parameter in inspect.signature(command).parameters.items()
        if name != "settings"
    ]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        settings = _settings({option.name: arguments.pop(option.name) for option in _OPTIONS})
        command(settings=settings if hints["settings"] is ServiceSettings else settings.models[0], **arguments)

    run.__signature__ = inspect.Signature([*own, *_OPTIONS])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *_OPTIONS]}
    return run


def _settings(options: Dict[str, Any]) -> ServiceSettings:
    file, options["config"] = options["config"], options.pop("model_config")
    if options["labels"] is not None:
        options["labels"] = _labels(options["labels"])
    flags = ModelSettings.parse({key: value for key, value in options.items() if value is not None}, "options")
    return load_settings(Path(file) if file else None, flags)


def _labels(text: str) -> Union[Path, List[str]]:
    is_file = Path(text).is_file() or text.lower().endswith(".txt") or ("/" in text and "," not in text)
    return Path(text) if is_file else [label.strip() for label in text.split(",")]
