"""Writes Caffe pairs with seeded weights."""

import math

import numpy as np

from gridsight.engines.caffe.importer import to_onnx
from gridsight.engines.caffe.prototxt import Prototxt
from gridsight.engines.caffe.weights import caffemodel_class


def write_pair(folder, text):
    """The path of the caffemodel, beside its prototxt, and each layer's arrays."""
    prototxt, rng, arrays = folder / "net.prototxt", np.random.default_rng(0), {}
    prototxt.write_text(text)

    def invent(layer, turn, shapes):
        # Matrices keep the signal's size. Vectors are positive, as some are variances.
        arrays[layer] = [
            rng.standard_normal(shape, np.float32) / np.float32(math.sqrt(math.prod(shape[1:])))
            if len(shape) > 1
            else rng.uniform(0.3, 1.0, shape).astype(np.float32)
            for shape in shapes
        ]
        return arrays[layer]

    to_onnx(Prototxt(prototxt), invent)
    return write_weights(prototxt.with_suffix(".caffemodel"), arrays), arrays


def write_weights(path, arrays):
    net = caffemodel_class()()
    for name, blobs in arrays.items():
        layer = net.layer.add(name=name.encode())
        for array in blobs:
            layer.blobs.add(data=[array.tobytes()]).shape.dim.extend(array.shape)
    path.write_bytes(net.SerializeToString())
    return path


def layer(kind, parameters="", bottoms="x", tops="y", name=None):
    ends = [f'{side}: "{blob}"' for side, blobs in (("bottom", bottoms), ("top", tops)) for blob in blobs.split()]
    return f'layer {{\n name: "{name or tops.split()[0]}" type: "{kind}" {" ".join(ends)}\n {parameters}\n}}\n'


def source(*shape, name="x"):
    return f'input: "{name}"\ninput_shape {{ {" ".join(f"dim: {size}" for size in shape)} }}\n'


def noise(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def opencv(weights, inputs, outputs):
    """OpenCV's own Caffe reader. It names outputs after layers."""
    import cv2

    net = cv2.dnn.readNetFromCaffe(str(weights.with_suffix(".prototxt")), str(weights))
    for name, array in inputs.items():
        net.setInput(array, name)
    return net.forward(list(outputs))


def assert_close(found, expected, tolerance=1e-4):
    """Relative to the largest value, which must be worth comparing."""
    assert found.shape == expected.shape
    assert np.ptp(expected) > 1e-3
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())
