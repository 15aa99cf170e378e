"""Writes a trained network as ONNX, node by node, so that the file holds only layers that a DLA takes."""

from __future__ import annotations

import operator
import os
from typing import Any, Sequence

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from torch import fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from tools.training.network import DetectNet
from tools.training.onnx_file import BOX_SCALE, BOXES, COVERAGE, INPUT, set_settings, set_size

SIZE = 640, 480
_OPERATORS: dict[Any, str] = {torch.relu: "Relu", torch.sigmoid: "Sigmoid", operator.add: "Add"}
_OPSET, _IR_VERSION = 13, 7


def export(network: DetectNet, labels: Sequence[str]) -> onnx.ModelProto:
    """Batch norm is folded. Weights are stored as FP16, each behind a Cast, and everything computes in FP32."""
    traced = fx.symbolic_trace(network.eval())
    layers = _fold_batch_norm(traced)
    first, *steps, last = traced.graph.nodes
    names = {step: step.name for step in steps} | dict(zip([first, *last.all_input_nodes], [INPUT, COVERAGE, BOXES]))
    nodes, weights = [], []
    for step in steps:
        inputs, layer = [names[source] for source in step.all_input_nodes], layers.get(step)
        attributes: dict[str, Any] = {}
        if isinstance(layer, (nn.Conv2d, nn.ConvTranspose2d)):
            kind = "ConvTranspose" if layer.transposed else "Conv"
            stored, weight, bias = (f"{step.name}.{part}" for part in ("half", "weight", "bias"))
            values = layer.state_dict()
            weights += [
                numpy_helper.from_array(values["weight"].half().numpy(), stored),
                numpy_helper.from_array(values["bias"].numpy(), bias),
            ]
            nodes.append(helper.make_node("Cast", [stored], [weight], to=TensorProto.FLOAT))
            inputs += [weight, bias]
            attributes.update(kernel_shape=layer.kernel_size, strides=layer.stride)
            attributes.update(pads=layer.padding * 2, dilations=layer.dilation)
        elif isinstance(layer, nn.MaxPool2d):
            kind = "MaxPool"
            attributes.update(kernel_shape=[layer.kernel_size] * 2, strides=[layer.stride] * 2)
            attributes.update(pads=[layer.padding] * 4)
        else:
            kind = _OPERATORS[step.target]
        nodes.append(helper.make_node(kind, inputs, [names[step]], step.name, **attributes))

    pixels, *grids = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", channels, None, None])
        for name, channels in ((INPUT, 3), (COVERAGE, len(labels)), (BOXES, 4 * len(labels)))
    )
    graph = helper.make_graph(nodes, "detectnet_v2", [pixels], grids, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
    set_size(model, *SIZE)
    set_settings(model, {"labels": list(labels), "clustering": "nms", "nms_iou": 0.4, "threshold": 0.4})
    onnx.checker.check_model(model, full_check=True)
    return model


def _fold_batch_norm(traced: fx.GraphModule) -> dict[fx.Node, Any]:
    """Drops the norms from the graph, and returns each remaining step's layer."""
    layers: dict[fx.Node, Any] = {}
    for step in [step for step in traced.graph.nodes if step.op == "call_module"]:
        layer = traced.get_submodule(str(step.target))
        if isinstance(layer, nn.BatchNorm2d):
            (source,) = step.all_input_nodes
            layers[source] = fuse_conv_bn_eval(layers[source], layer, layers[source].transposed)
            step.replace_all_uses_with(source)
            traced.graph.erase_node(step)
        else:
            layers[step] = layer
    return layers


def differences(model: onnx.ModelProto, network: DetectNet, pixels: NDArray[np.float32]) -> tuple[float, float]:
    """How far ONNX Runtime is from PyTorch at worst: in coverage, and in pixels of a box's edge."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read at the import
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    with torch.no_grad():
        expected = network.eval()(torch.from_numpy(pixels))
    outputs = session.run([COVERAGE, BOXES], {INPUT: pixels})
    coverage, boxes = (float(np.abs(ours - theirs.numpy()).max()) for ours, theirs in zip(outputs, expected))
    return coverage, boxes * BOX_SCALE
