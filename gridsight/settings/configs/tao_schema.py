"""The fields of TAO's DetectNet_v2 specs, for protobuf's text parser. One schema serves all versions."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from gridsight.core.errors import SettingsError
from gridsight.core.messages import message_class

ALGORITHMS = ("DBSCAN", "NMS", "HYBRID")
PRECISIONS = ("FP32", "FP16", "INT8")

_DBSCAN = {"dbscan_eps": float, "dbscan_min_samples": float, "dbscan_confidence_threshold": float}
_CELLS = {"coverage_threshold": float, "minimum_bounding_box_height": float}
_CLUSTERING = {
    **_DBSCAN,
    **_CELLS,
    "clustering_algorithm": ALGORITHMS,
    "neighborhood_size": int,
    "nms_iou_threshold": float,
    "nms_confidence_threshold": float,
}
_COLOR = dict.fromkeys("RGB", int)
_HANDLER = {
    "clustering_config": _CLUSTERING,
    "confidence_model": str,
    "confidence_threshold": float,
    "output_map": str,
    "bbox_color": _COLOR,
}
_SPEC = {
    # Inference.
    "inferencer_config": {
        **dict.fromkeys(("batch_size", "image_height", "image_width", "image_channels", "gpu_index", "stride"), int),
        **{key: [str] for key in ("input_nodes", "output_nodes", "target_classes")},
        "tlt_config": {"model": str},
        "tensorrt_config": {
            **dict.fromkeys(("caffemodel", "prototxt", "uff_model", "etlt_model", "trt_engine"), str),
            "parser": ("CAFFE", "UFF", "ETLT"),
            "backend_data_type": PRECISIONS,
            "save_engine": bool,
            "calibrator_config": {"calibration_cache": str, "calibration_tensorfile": str, "n_batches": int},
        },
    },
    "bbox_handler_config": {
        "kitti_dump": bool,
        "disable_overlay": bool,
        "overlay_linewidth": int,
        "postproc_classes": [str],
        "classwise_bbox_handler_config": [{"key": str, "value": _HANDLER}],
        "wandb_config": {},
    },
    # The Triton client's clustering.
    "linewidth": int,
    "stride": int,
    "classwise_clustering_config": [
        {"key": str, "value": {**_CELLS, "dbscan_config": {**_DBSCAN, "neighborhood_size": int}, "bbox_color": _COLOR}}
    ],
    # Training: only the parts that bear on inference.
    "postprocessing_config": {
        "target_class_config": [
            {
                "key": str,
                "value": {"clustering_config": _CLUSTERING, "confidence_config": {"confidence_model_filename": str}},
            }
        ]
    },
    "cost_function_config": {"target_classes": [{"name": str}]},
    "model_config": {"objective_set": {"bbox": {"scale": float, "offset": float}}},
}


def parse_spec(text: str, path: Path, skip_unknown: bool = False) -> Any:
    try:
        return text_format.Merge(text, _spec_class()(), allow_unknown_field=skip_unknown)
    # protobuf raises SystemError for an enum's word that is not UTF-8.
    except (text_format.ParseError, ValueError, RecursionError, SystemError) as error:
        raise SettingsError(f"{path} is not a valid TAO DetectNet_v2 spec: {str(error)[:500]}") from None


@lru_cache(maxsize=None)
def _spec_class() -> Any:
    return message_class(_SPEC)
