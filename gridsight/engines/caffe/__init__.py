"""Reads a Caffe pair, a prototxt and a caffemodel, as an ONNX graph."""

from __future__ import annotations

from pathlib import Path

import onnx

from gridsight.core.errors import ModelError
from gridsight.engines.caffe.graph import Blob, Graph
from gridsight.engines.caffe.importer import to_onnx
from gridsight.engines.caffe.prototxt import Prototxt
from gridsight.engines.caffe.registry import layer_type
from gridsight.engines.caffe.weights import Caffemodel

__all__ = ["Blob", "Graph", "is_caffe", "layer_type", "read_caffe"]

_TEXT, _WEIGHTS = ".prototxt", ".caffemodel"


def is_caffe(path: Path) -> bool:
    return path.suffix.lower() in (_TEXT, _WEIGHTS)


def read_caffe(path: Path, prototxt: Path | None = None) -> onnx.ModelProto:
    """`path` is the weights, or the prototxt. What is not given is looked for beside it."""
    try:
        path.stat()
        if path.suffix.lower() == _TEXT:
            prototxt, path = prototxt or path, _beside(path, _WEIGHTS, [path.stem])
        network = Prototxt(prototxt or _beside(path, _TEXT, [path.stem, "deploy"]))
        return to_onnx(network, Caffemodel(path))
    except OSError as error:
        raise ModelError(f"cannot read the model {error.filename}: {error.strerror}") from None


def _beside(path: Path, suffix: str, stems: list[str]) -> Path:
    """The file with one of these names, or else the only one of its kind."""
    files = sorted(file for file in path.parent.iterdir() if file.suffix.lower() == suffix)
    named = [file for stem in stems for file in files if file.stem.lower() == stem.lower()]
    if named or len(files) == 1:
        return (named or files)[0]
    found = f"there are several: {', '.join(file.name for file in files)}" if files else "there is none"
    raise ModelError(
        f"{path} needs its {suffix} file, and beside it {found}; give the {_WEIGHTS} as the model, and the {_TEXT} "
        "as the setting 'prototxt'"
    )
