"""What the config of DeepStream's nvinfer means."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any, NoReturn

from gridsight.core.errors import SettingsError
from gridsight.settings.configs.common import (
    BOX_CODING,
    beside,
    choose_model,
    complete_rules,
    just_above,
    with_exceptions,
)
from gridsight.settings.configs.keyfile import Group, Groups
from gridsight.settings.configs.nvinfer_keys import CLASS_KEYS, PROPERTY_KEYS, check_names, refuse_unsupported
from gridsight.settings.model import ModelSettings

log = logging.getLogger(__name__)

_CLUSTER_MODES = {0: "group-rectangles", 1: "deepstream-dbscan", 2: "deepstream-nms", 3: "deepstream-hybrid", 4: "none"}
_SHARED = "class-attrs-all"


def read(groups: Groups, path: Path) -> ModelSettings:
    numbered = {name.lower() for name in groups if re.fullmatch(r"(?i)class-attrs-[0-9]{1,9}", name)}
    check_names(groups, {"property", _SHARED, *numbered}, f"{path}: the group")
    properties = Group(groups.get("property", {}), f"{path}: [property]")
    check_names(properties.values, PROPERTY_KEYS, properties.origin)
    refuse_unsupported(properties)
    attributes = {name: _class_attributes(groups.get(name, {}), f"{path}: [{name}]") for name in {_SHARED, *numbered}}
    settings = {
        **_files(properties, path),
        **_engine(properties),
        **_preprocessing(properties),
        **_tensors(properties),
        **BOX_CODING,
        **_classes(properties, attributes),
    }
    if properties.choice("process-mode", {1: "primary", 2: "secondary"}, default=1) == "secondary":
        settings["crops"] = _crops(properties)
    if properties.integer("interval"):
        log.warning("%s: interval skips frames in DeepStream; gridsight looks at every frame it has time for", path)
    return ModelSettings.parse(settings, str(path))


def refuse_application_config(text: str, path: Path) -> NoReturn:
    named = ", ".join(re.findall(r"(?m)^[ \t]*config-file(?:-path)? *[=:] *(\S+)", text))
    raise SettingsError(f"{path} configures deepstream-app; pass the detector's own config-file instead ({named})")


def _files(properties: Group, path: Path) -> dict[str, Any]:
    def file(key: str) -> Path | None:
        return beside(path, properties.text(key))

    model = choose_model(
        onnx=file("onnx-file"),
        caffe=file("model-file"),
        prototxt=file("proto-file"),
        engine=file("model-engine-file"),
        closed=file("tlt-encoded-model") or file("uff-file"),
    )
    others = {"labels": file("labelfile-path"), "calibration": file("int8-calib-file")}
    return {**model, **{key: value for key, value in others.items() if value}}


def _engine(properties: Group) -> dict[str, Any]:
    precision = properties.choice("network-mode", {0: "fp32", 1: "int8", 2: "fp16", 3: "best"})
    best = "int8" if properties.text("int8-calib-file") else "fp16"
    settings: dict[str, Any] = {"precision": best if precision == "best" else precision}
    if properties.flag("enable-dla"):
        settings["device"] = [f"dla{properties.integer('use-dla-core')}"]
    elif properties.integer("gpu-id"):
        settings["device"] = [f"gpu{properties.integer('gpu-id')}"]
    if properties.integer("workspace-size"):
        settings["workspace_mb"] = max(properties.integer("workspace-size"), 16)
    return settings


def _preprocessing(properties: Group) -> dict[str, Any]:
    letterbox = "letterbox-center" if properties.flag("symmetric-padding") else "letterbox"
    # Grey needs no setting: a model with one input channel gets it.
    color = properties.choice("model-color-format", {0: "rgb", 1: "bgr", 2: "grey"})
    return {
        "resize": letterbox if properties.flag("maintain-aspect-ratio") else "stretch",
        "filter": properties.choice("scaling-filter", {0: "nearest", 1: "bilinear", 4: "lanczos", 6: "nearest"}),
        "channel_order": "bgr" if color == "bgr" else "rgb",
        "scale": properties.number("net-scale-factor", default=1),
        "mean": properties.numbers("offsets") or [0],
    }


def _tensors(properties: Group) -> dict[str, Any]:
    names, tensors = properties.texts("output-blob-names"), {}
    for role, part in (("coverage", "cov"), ("boxes", "bbox")) if names else ():
        matching = [name for name in names if part in name]
        if not matching:
            properties.refuse("output-blob-names", f"no name contains '{part}', so this is not a DetectNet")
        # NVIDIA's usual names are found anyway, and are often left over from another model, which DeepStream allows.
        if not re.match(rf"(output|conv2d)_{part}(/Sigmoid|/BiasAdd)?(:0)?$", matching[-1]):
            tensors[role] = matching[-1]
    return {"tensors": tensors} if tensors else {}


def _crops(properties: Group) -> dict[str, Any]:
    sizes = {
        f"{end}_{side}": properties.number(f"input-object-{end}-{side}")
        for end in ("min", "max")
        for side in ("width", "height")
    }
    classes = [int(number) for number in properties.numbers("operate-on-class-ids")]
    return {"classes": classes, **{key: size for key, size in sizes.items() if size}}


def _class_attributes(values: dict[str, str], origin: str) -> Group:
    check_names(values, CLASS_KEYS, origin)
    return Group({"pre-cluster-threshold" if key == "threshold" else key: v for key, v in values.items()}, origin)


def _classes(properties: Group, attributes: dict[str, Group]) -> dict[str, Any]:
    count = properties.integer("num-detected-classes")
    if not count:
        raise SettingsError(f"{properties.origin} a detector's config must set num-detected-classes")
    for_all = attributes.pop(_SHARED)
    shared, classes = _rules(properties, for_all), {}
    for name, group in sorted(attributes.items()):
        class_id = int(name.rpartition("-")[2])
        if class_id >= count:
            raise SettingsError(f"{group.origin} there is no such class, as num-detected-classes is {count}")
        classes[class_id] = _rules(properties, Group({**for_all.values, **group.values}, group.origin))
    for hidden in map(int, properties.numbers("filter-out-class-ids")):
        if 0 <= hidden < count:
            classes[hidden] = {**classes.get(hidden, {}), "enabled": False}
    return {**with_exceptions(shared, classes), "class_limit": count}


def _rules(properties: Group, group: Group) -> dict[str, Any]:
    clustering = properties.choice("cluster-mode", _CLUSTER_MODES, default=int(properties.flag("enable-dbscan")))
    before, after = group.number("pre-cluster-threshold", default=0.2), group.number("post-cluster-threshold")
    rules: dict[str, Any] = {
        "clustering": clustering,
        "coverage_threshold": before,
        "nms_iou": group.number("nms-iou-threshold", default=0.3, most=1),
        "top_k": group.integer("topk") if "topk" in group.values else None,
        "min_width": group.number("detected-min-w"),
        "min_height": group.number("detected-min-h"),
        "max_width": group.number("detected-max-w") or None,
        "max_height": group.number("detected-max-h") or None,
        "roi_top": group.number("roi-top-offset"),
        "roi_bottom": group.number("roi-bottom-offset"),
    }
    if properties.flag("crop-objects-to-roi-boundary") and (rules["roi_top"] or rules["roi_bottom"]):
        properties.refuse("crop-objects-to-roi-boundary", "gridsight drops boxes that leave the ROI; set this to 0")

    if clustering in ("deepstream-dbscan", "deepstream-hybrid"):
        rules.update(eps=group.number("eps"), min_samples=group.integer("minBoxes"))
    if clustering == "deepstream-dbscan":
        rules.update(min_coverage_sum=group.number("dbscan-min-score"))
    elif clustering in ("deepstream-nms", "deepstream-hybrid"):
        after = just_above(after)
    else:
        after = 0
    if clustering == "group-rectangles":
        rules.update(eps=group.number("eps"), min_samples=group.integer("group-threshold"), top_k=None)
        if not rules["min_samples"] and "cluster-mode" not in properties.values:
            # Such a config can only have worked in a DeepStream built without OpenCV, which does this instead.
            rules.update(clustering="deepstream-nms", nms_iou=0.5, top_k=20)
    # No box is less confident than its weakest cell, so this changes nothing, and shows the threshold in force.
    return complete_rules(group.origin, **rules, threshold=max(before, after))
