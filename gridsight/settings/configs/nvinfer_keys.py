"""The keys that nvinfer knows, and those of them that gridsight cannot honour."""

from __future__ import annotations

import difflib
import logging
from typing import Collection, Iterable

from gridsight.core.errors import SettingsError
from gridsight.settings.configs.keyfile import Group

log = logging.getLogger(__name__)

_REFUSED_VALUES = {
    "engine-create-func-name": "gridsight cannot build a network with custom code; export it as ONNX",
    "custom-network-config": "gridsight cannot build a network with custom code; export it as ONNX",
    "mean-file": "gridsight subtracts one mean per channel, not an image; give offsets instead",
}
_REFUSED_FLAGS = {
    "is-classifier": "this is a classifier, and gridsight runs DetectNet detectors",
    "network-input-order": "gridsight feeds channels first (NCHW); export the model that way",
    "input-tensor-from-meta": "nvdspreprocess prepares the input; copy its settings here and remove this key",
    "overwrite-input-tensor": "gridsight cannot take tensors from files; remove this key",
    "overwrite-output-tensor": "gridsight cannot take tensors from files; remove this key",
}
# NVIDIA's sample parser decodes as the built-in one does.
_DETECTNET_PARSERS = ("", "NvDsInferParseCustomResnet")

PROPERTY_KEYS = {
    *_REFUSED_VALUES,
    *_REFUSED_FLAGS,
    # Read.
    *("onnx-file", "model-file", "proto-file", "model-engine-file", "tlt-encoded-model", "uff-file"),
    *("labelfile-path", "int8-calib-file", "output-blob-names", "num-detected-classes", "filter-out-class-ids"),
    *("network-type", "network-mode", "layer-device-precision", "gpu-id", "enable-dla", "use-dla-core"),
    *("net-scale-factor", "offsets", "model-color-format", "maintain-aspect-ratio", "symmetric-padding"),
    *("scaling-filter", "cluster-mode", "enable-dbscan", "crop-objects-to-roi-boundary", "workspace-size"),
    *("parse-bbox-func-name", "process-mode", "interval", "operate-on-class-ids", "input-object-min-width"),
    *("input-object-min-height", "input-object-max-width", "input-object-max-height"),
    # The model says these itself.
    *("infer-dims", "input-dims", "uff-input-dims", "uff-input-order", "uff-input-blob-name", "tlt-model-key"),
    *("force-implicit-batch-dim", "output-io-formats", "strongly-typed"),
    # For secondary detectors and other kinds of network.
    *("operate-on-gie-id", "secondary-reinfer-interval", "classifier-type"),
    *("classifier-threshold", "classifier-async-mode", "parse-classifier-func-name", "segmentation-threshold"),
    *("segmentation-output-order", "parse-segmentation-func-name", "parse-bbox-instance-mask-func-name"),
    "output-instance-mask",
    # For DeepStream's own pipeline.
    *("gie-unique-id", "batch-size", "scaling-compute-hw", "custom-lib-path", "parse-func", "output-tensor-meta"),
    *("tensor-meta-pool-size", "disable-output-host-copy", "auto-inc-mem", "max-gpu-mem-per", "warmup-engine"),
    *("dump-input-tensor", "dump-output-tensor", "ip-tensor-file", "op-tensor-files", "raw-output-file-write"),
    *("dynamic-properties", "stabilize-buffer-count"),
}
CLASS_KEYS = {
    *("threshold", "pre-cluster-threshold", "post-cluster-threshold", "eps", "group-threshold", "minBoxes"),
    *("dbscan-min-score", "nms-iou-threshold", "topk", "roi-top-offset", "roi-bottom-offset", "detected-min-w"),
    *("detected-min-h", "detected-max-w", "detected-max-h", "border-color", "bg-color"),
}


def check_names(names: Iterable[str], known: Collection[str], origin: str) -> None:
    """DeepStream skips what it does not know, so a working config may hold anything."""
    spelling = {name.lower(): name for name in known}
    for name in names:
        if name in known:
            continue
        if name.lower() in spelling:
            raise SettingsError(
                f"{origin} DeepStream skips '{name}' for its letter case; "
                f"write '{spelling[name.lower()]}' to apply it, or remove it"
            )
        hint = "".join(f"; did you mean '{close}'?" for close in difflib.get_close_matches(name, known, n=1))
        log.warning("%s '%s' is skipped, as in DeepStream%s", origin, name, hint)


def refuse_unsupported(properties: Group) -> None:
    kind = properties.integer("network-type")
    if kind:
        names = {1: "a classifier", 2: "a segmentation network", 3: "an instance segmentation network"}
        properties.refuse(
            "network-type", f"this is {names.get(kind, 'a custom network')}, and gridsight runs DetectNet detectors"
        )
    if properties.text("parse-bbox-func-name") not in _DETECTNET_PARSERS:
        properties.refuse("parse-bbox-func-name", "this model needs a custom parser; gridsight decodes DetectNet only")
    for key, reason in _REFUSED_VALUES.items():
        if properties.text(key):
            properties.refuse(key, reason)
    for key, reason in _REFUSED_FLAGS.items():
        if properties.flag(key):
            properties.refuse(key, reason)
    if properties.text("layer-device-precision") and properties.integer("network-mode"):
        properties.refuse("layer-device-precision", "gridsight cannot set precision by layer; remove this key")
