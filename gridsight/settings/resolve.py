"""From what the user named to the files and settings of a model."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Collection

from gridsight.core.errors import ModelError, SettingsError
from gridsight.settings.configs import read_model_config
from gridsight.settings.labels import read_labels
from gridsight.settings.model import ModelSettings
from gridsight.settings.named import NAMED_MODELS, NamedModel
from gridsight.settings.paths import exists, is_file

log = logging.getLogger(__name__)

BUILT_IN_MODEL = Path(__file__).parent.parent / "models" / "builtin.onnx"

_OF_THE_MODEL_FILE = ("model", "prototxt", "calibration")
_GROUPING_RULES = ("eps", "min_samples", "min_coverage_sum", "min_cluster_height")
_SAME_GROUPING = ({"hybrid", "dbscan"}, {"deepstream-hybrid", "deepstream-dbscan"})
_NAMES = ", ".join(NAMED_MODELS)
_EXPORT = "export your .tlt or .hdf5 checkpoint with TAO 5's `detectnet_v2 export`, which writes plain ONNX"
_UNREADABLE = {
    ".etlt": (
        f"is encrypted, and only NVIDIA's tools can open it. Pass --model with a name ({_NAMES}) for NVIDIA's ONNX "
        f"version; or {_EXPORT}; or make an engine on this machine with `tao-converter -k KEY -d C,H,W "
        "-o output_cov/Sigmoid,output_bbox/BiasAdd -e model.engine FILE.etlt` and pass --model model.engine"
    ),
    ".uff": f"is in the UFF format; pass --model with an engine built from it on this machine, or {_EXPORT}",
    ".tlt": f"is a training checkpoint; {_EXPORT}",
    ".hdf5": f"is a training checkpoint; {_EXPORT}",
}


def resolve(settings: ModelSettings, config: ModelSettings | None = None) -> ModelSettings:
    """Settings whose `model` is the path of a local file: the user's, over a config's, over a named model's.

    `config` is what `settings.config` says, if the caller has read it already.
    """
    if settings.model == BUILT_IN_MODEL.stem and not is_file(settings.model):
        settings = _updated(settings, model=BUILT_IN_MODEL)
    named = _named_model(settings.model)
    if settings.config is not None:
        settings = _over_config(settings, config or read_model_config(settings.config), settings.config, named)
    if named is not None:
        return _over_named_model(settings, named)
    if settings.model is None:
        return _updated(settings, model=BUILT_IN_MODEL)
    _refuse_unreadable(Path(settings.model))
    return settings


def _named_model(model: str | None) -> NamedModel | None:
    if model is None or is_file(model):
        return None
    if model.lower() not in NAMED_MODELS and model == Path(model).stem:
        raise ModelError(f"there is no model file or name '{model}'; the names are {_NAMES}")
    return NAMED_MODELS.get(model.lower())


def _refuse_unreadable(model: Path) -> None:
    if model.suffix.lower() in _UNREADABLE:
        raise ModelError(f"{model} {_UNREADABLE[model.suffix.lower()]}")


def _over_named_model(settings: ModelSettings, named: NamedModel) -> ModelSettings:
    files = {"model": named.fetch(named.onnx)}
    if settings.precision == "int8" and settings.calibration is None and named.calibration:
        files["calibration"] = named.fetch(named.calibration)
    return _updated(settings.over(named.settings), **files)


def _over_config(user: ModelSettings, config: ModelSettings, path: Path, named: NamedModel | None) -> ModelSettings:
    # A key that is given as null is no replacement.
    user = _without(user, [key for key in (*_OF_THE_MODEL_FILE, "labels") if getattr(user, key) is None])
    if user.model is not None:
        config = _without(config, _OF_THE_MODEL_FILE)
    elif config.model is None:
        raise SettingsError(f"{path} names no model; pass --model with a file or a name ({_NAMES})")
    elif not exists(config.model):
        _refuse_unreadable(Path(config.model))
        raise ModelError(f"{path} names the model {config.model}, which is not there; correct it, or pass --model")

    if user.labels is None and isinstance(config.labels, Path) and not exists(config.labels):
        log.warning("%s names the labels %s, which are not there; pass --labels to name others", path, config.labels)
        config = _without(config, ["labels"])
    if user.backend == "cpu":
        config = _without(config, ["device"])
    if "clustering" in user.model_fields_set and not _groups_alike(user, config):
        # One method's eps and counts mean something else, or nothing, to another.
        config = _without(config, _GROUPING_RULES)
    config = _with_usable_precision(config, user, named)
    return user.over(_with_floors_lowered(config, user, named))


def _groups_alike(user: ModelSettings, config: ModelSettings) -> bool:
    methods = {user.clustering, config.clustering}
    return len(methods) == 1 or (methods in _SAME_GROUPING and config.eps > 0)


def _with_usable_precision(config: ModelSettings, user: ModelSettings, named: NamedModel | None) -> ModelSettings:
    """Configs name stale caches, and ask for INT8 without one. DeepStream then builds in FP16."""
    if "precision" in user.model_fields_set:
        return config if user.precision == "int8" else _without(config, ["calibration"])
    if config.precision == "int8":
        if user.calibration or (named and named.calibration) or (config.calibration and exists(config.calibration)):
            return config
        log.warning(
            "%s asks for INT8, but this model has no calibration file; any engine built for it is FP16, "
            "except where the model itself is quantized",
            user.config,
        )
        config = _updated(config, precision="fp16")
    return _without(config, ["calibration"])


def _with_floors_lowered(config: ModelSettings, user: ModelSettings, named: NamedModel | None) -> ModelSettings:
    """A config drops weak cells before clustering, which would make a lower `threshold` of the user's do nothing."""
    values = config.given()
    classes = values["classes"]
    lowest = [user.threshold] if "threshold" in user.model_fields_set else []
    if "clustering" not in user.model_fields_set and _judges_cells_singly(config):
        # `threshold` then drops the same cells as the floor did, and one request can lower it too.
        lowest.append(ModelSettings().coverage_threshold)
    for rules in (values, *classes.values()):
        if "coverage_threshold" in rules:
            rules["coverage_threshold"] = min([rules["coverage_threshold"], *lowest])
    labels = user.labels or config.labels or (named.settings.labels if named else None) or []
    for key, given in user.classes.items():
        if "threshold" in given.model_fields_set:
            floor = {**values, **classes.get(_class_id(key, labels), {})}["coverage_threshold"]
            classes[key] = {**classes.pop(key, {}), "coverage_threshold": min(floor, given.threshold)}
    return ModelSettings.parse(values)


def _judges_cells_singly(config: ModelSettings) -> bool:
    is_taos = config.clustering in ("nms", "dbscan", "hybrid")
    return not is_taos and not any(rules.given().get("min_samples") for rules in (config, *config.classes.values()))


def _class_id(key: int | str, labels: list[str] | Path) -> int | str:
    """nvinfer numbers its classes, where users name them."""
    names = [label.casefold() for label in (read_labels(labels) if isinstance(labels, Path) else labels)]
    return names.index(str(key).casefold()) if str(key).casefold() in names else key


def _updated(settings: ModelSettings, **values: Any) -> ModelSettings:
    return ModelSettings.parse({**settings.given(), **values})


def _without(settings: ModelSettings, keys: Collection[str]) -> ModelSettings:
    """As if these keys had not been given, for all classes or for one."""
    omitted = dict.fromkeys(keys, True)
    exclude: Any = {**omitted, "classes": {"__all__": omitted}}
    return ModelSettings.parse(settings.model_dump(exclude_unset=True, exclude=exclude))
