"""`gridsight convert`: a Caffe pair to ONNX."""

import logging
from pathlib import Path
from typing import Optional

import typer

from gridsight.core.errors import SettingsError

log = logging.getLogger(__name__)


def convert(
    prototxt: Path = typer.Argument(..., help="The network's deploy.prototxt."),
    caffemodel: Path = typer.Argument(..., help="Its weights."),
    output: Optional[Path] = typer.Option(None, "--output", "-o", help="By default, the weights' name with .onnx."),
) -> None:
    """Convert a Caffe model to ONNX."""
    from gridsight.core.files import write_atomically
    from gridsight.engines.caffe import read_caffe
    from gridsight.engines.model_file import onnx_tensors

    if prototxt.suffix.lower() == ".caffemodel" or caffemodel.suffix.lower() == ".prototxt":
        prototxt, caffemodel = caffemodel, prototxt
    if output is None:
        output = caffemodel.with_suffix(".onnx")
        if output.exists():
            raise SettingsError(f"{output} exists; to replace it, name it with --output")
    if output.resolve() in (prototxt.resolve(), caffemodel.resolve()):
        raise SettingsError(f"the output would replace the input {output}")
    graph = read_caffe(caffemodel, prototxt)
    write_atomically(output, graph.SerializeToString(), mode=0o644)
    log.info("wrote %s: %s", output, ", ".join(map(str, onnx_tensors(graph))))
