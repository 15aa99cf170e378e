"""What TAO's inference, training and clustering specs mean."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from gridsight.core.errors import SettingsError
from gridsight.settings.configs.common import (
    BOX_CODING,
    beside,
    choose_model,
    complete_rules,
    just_above,
    with_exceptions,
)
from gridsight.settings.configs.tao_schema import ALGORITHMS, PRECISIONS, parse_spec
from gridsight.settings.model import ModelSettings

_PREPROCESSING = {"resize": "stretch", "filter": "lanczos", "channel_order": "rgb", "scale": 1 / 255, "mean": [0]}


def read_inference_spec(text: str, path: Path) -> ModelSettings:
    spec = parse_spec(text, path, skip_unknown="wandb_config" in text)
    handler, names = spec.bbox_handler_config, list(spec.inferencer_config.target_classes)
    entries = {entry.key: entry.value for entry in handler.classwise_bbox_handler_config}
    rules = {name: _handler_rules(entry, f"{path}: class '{name}'") for name, entry in entries.items()}
    classes = _by_class_id(names, rules, "inferencer_config", path)
    for class_id, name in enumerate(names):
        if handler.postproc_classes and name not in handler.postproc_classes:
            classes[class_id] = {**classes[class_id], "enabled": False}
    labels = [entries[name].output_map or name if name in entries else name for name in names]
    return _settings(path, classes[0], classes, labels=labels, **_model(spec.inferencer_config, path))


def read_training_spec(text: str, path: Path) -> ModelSettings:
    spec = parse_spec(text, path, skip_unknown=True)
    rules = {}
    for entry in spec.postprocessing_config.target_class_config:
        origin = f"{path}: class '{entry.key}'"
        if entry.value.confidence_config.confidence_model_filename:
            raise SettingsError(f"{origin}: gridsight cannot run a confidence model; remove confidence_config")
        rules[entry.key] = _clustering_rules(entry.value.clustering_config, origin)
    names = [entry.name for entry in spec.cost_function_config.target_classes]
    classes = _by_class_id(names, rules, "cost_function_config", path)
    box = spec.model_config.objective_set.bbox
    coding = {"box_scale": box.scale, "box_offset": box.offset} if box.scale else {}
    return _settings(path, classes[0], classes, labels=names, **coding)


def read_clustering_spec(text: str, path: Path) -> ModelSettings:
    """The Triton client's file. It names classes, but not their order or the model."""
    classes = {}
    for entry in parse_spec(text, path).classwise_clustering_config:
        origin = f"{path}: class '{entry.key}'"
        rules = _dbscan_rules(entry.value, entry.value.dbscan_config, origin)
        classes[entry.key] = complete_rules(origin, **rules, clustering="dbscan")
    if not classes:
        raise SettingsError(f"{path}: classwise_clustering_config names no class")
    # Every class stays listed, so that one that the model lacks is noticed.
    return _settings(path, {**next(iter(classes.values())), "enabled": False}, classes)


def _settings(path: Path, shared: dict[str, Any], classes: dict[Any, Any], **others: Any) -> ModelSettings:
    rules = with_exceptions(shared, classes)
    return ModelSettings.parse({**_PREPROCESSING, **BOX_CODING, **rules, **others}, str(path))


def _by_class_id(names: list[str], rules: dict[str, Any], block: str, path: Path) -> dict[int, Any]:
    if not names:
        raise SettingsError(f"{path}: {block} lists no target_classes, so this is not a whole DetectNet_v2 spec")
    for name in names:
        if name not in rules and "default" not in rules:
            raise SettingsError(f"{path}: there is no clustering_config for the class '{name}', and no 'default'")
    return {class_id: rules.get(name) or rules["default"] for class_id, name in enumerate(names)}


def _model(inferencer: Any, path: Path) -> dict[str, Any]:
    tensorrt = inferencer.tensorrt_config
    source = tensorrt.etlt_model or tensorrt.uff_model or inferencer.tlt_config.model
    is_onnx = source.lower().endswith(".onnx")
    settings = choose_model(
        onnx=beside(path, source if is_onnx else ""),
        caffe=beside(path, tensorrt.caffemodel),
        prototxt=beside(path, tensorrt.prototxt),
        engine=beside(path, tensorrt.trt_engine),
        closed=beside(path, "" if is_onnx else source),
    )
    # A spec that only names an engine says nothing of how to build one.
    if source or tensorrt.caffemodel or tensorrt.HasField("backend_data_type"):
        settings["precision"] = PRECISIONS[tensorrt.backend_data_type].lower()
    if tensorrt.calibrator_config.calibration_cache:
        settings["calibration"] = beside(path, tensorrt.calibrator_config.calibration_cache)
    if inferencer.gpu_index:
        settings["device"] = [f"gpu{inferencer.gpu_index}"]
    return settings


def _handler_rules(handler: Any, origin: str) -> dict[str, Any]:
    rules = _clustering_rules(handler.clustering_config, origin)
    if rules["clustering"] == "nms":
        return rules
    if handler.confidence_model not in ("", "aggregate_cov"):
        raise SettingsError(
            f"{origin}: gridsight has no confidence_model '{handler.confidence_model}'; "
            "use 'aggregate_cov', as TAO Deploy always does"
        )
    # Before TAO 3 the threshold stood outside clustering_config.
    return {**rules, "min_coverage_sum": rules["min_coverage_sum"] or handler.confidence_threshold}


def _clustering_rules(config: Any, origin: str) -> dict[str, Any]:
    algorithm = ALGORITHMS[config.clustering_algorithm].lower()
    rules = {"coverage_threshold": config.coverage_threshold}
    if algorithm != "nms":
        rules.update(_dbscan_rules(config, config, origin))
    if algorithm != "dbscan":
        rules.update(
            nms_iou=config.nms_iou_threshold or 0.3, threshold=just_above(config.nms_confidence_threshold or 0.1)
        )
    return complete_rules(origin, **rules, clustering=algorithm)


def _dbscan_rules(cells: Any, dbscan: Any, origin: str) -> dict[str, Any]:
    if not dbscan.dbscan_eps:
        raise SettingsError(f"{origin}: dbscan_eps is missing or 0, so no cells could form a cluster")
    return {
        "coverage_threshold": cells.coverage_threshold,
        "min_cluster_height": cells.minimum_bounding_box_height,
        "eps": dbscan.dbscan_eps,
        "min_samples": dbscan.dbscan_min_samples,
        "min_coverage_sum": dbscan.dbscan_confidence_threshold,
    }
