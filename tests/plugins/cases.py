"""Seeded cases for every layer: odd sizes, ties, and boxes and points that are out of range."""

import itertools
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from gridsight.kernels.plugins import LAYERS, Kind

BATCH, CHANNELS, HEIGHT, WIDTH = 3, 11, 45, 53  # a plane has over 2048 pixels, which FP16 cannot count


class Case(NamedTuple):
    operator: str
    inputs: tuple
    attributes: dict

    @property
    def layer(self):
        return LAYERS[self.operator].parse(self.attributes)

    def expected(self, arrays):
        with np.errstate(all="ignore"):
            return self.layer.twin(*(arrays[name] for name in self.inputs))

    def __str__(self):
        return "-".join([self.operator, *self.inputs, *(f"{key}={value}" for key, value in self.attributes.items())])


POOLS = [
    {"kernel_shape": (2, 2), "strides": (2, 2), "ceil_mode": 1},
    {"kernel_shape": (3, 3), "strides": (2, 2), "pads": (1, 1, 1, 1)},
    {"kernel_shape": (3, 2), "strides": (1, 3), "pads": (1, 0, 1, 0), "dilations": (2, 3)},
]
CASES = [
    *(Case("MaxPoolWithMask", ("ties",), pool) for pool in POOLS),
    Case("MaxUnpool", ("pooled", "mask0"), {"kernel_shape": (2, 2), "strides": (2, 2), "size": (HEIGHT, WIDTH)}),
    Case("MaxUnpool", ("pooled", "mask1"), POOLS[1]),
    Case("MaxRoiPool", ("first", "boxes"), {"pooled_shape": (7, 6), "spatial_scale": 0.25}),
    Case("MaxRoiPool", ("ties", "boxes"), {"pooled_shape": (1, 3)}),
    Case("CropAndResize", ("first", "boxes"), {"pooled_shape": (7, 6), "spatial_scale": 0.25}),
    Case("CropAndResize", ("first", "shares"), {"pooled_shape": (1, 9), "normalized": 1, "extrapolation_value": -2.5}),
    *(
        Case("GridSample", ("first", "grid"), {"mode": mode, "padding_mode": padding, "align_corners": corners})
        for mode, padding, corners in itertools.product(
            ("bilinear", "nearest"), ("zeros", "border", "reflection"), (0, 1)
        )
    ),
    Case("Correlation", ("first", "second"), {"max_displacement": 4, "pad_size": 4}),
    Case("Correlation", ("first", "second"), {"max_displacement": 10, "pad_size": 10, "stride1": 3, "stride2": 2}),
    Case("Correlation", ("first", "second"), {"max_displacement": 3, "pad_size": 1, "kernel_size": 3, "stride2": 2}),
    Case("Correlation", ("first", "second"), {"max_displacement": 1, "pad_size": 4, "kernel_size": 5, "stride1": 2}),
]


def inputs(batch=BATCH, boxes=37, wild=False):
    """Real values are exact in FP16. `wild` adds what PyTorch leaves undefined."""
    rng = np.random.default_rng(batch)
    shape = (batch, CHANNELS, HEIGHT, WIDTH)

    def real(size):
        return rng.normal(size=size).astype(np.float16).astype(np.float32)

    arrays = {"first": real(shape), "second": real(shape), "ties": rng.integers(-3, 1, shape).astype(np.float32)}
    arrays["ties"][0, 0, :4, :4] = -np.inf
    for index in (0, 1):
        arrays[f"mask{index}"] = Case("MaxPoolWithMask", ("first",), POOLS[index]).expected(arrays)[1]
    arrays["pooled"] = real(arrays["mask0"].shape)
    arrays["grid"] = rng.uniform(-3.5, 3.5, (batch, 13, 17, 2)).astype(np.float32)
    arrays["grid"][:, 0, :5] = np.array([-1, 0, 1, 0.5, -0.75], np.float32)[:, None]
    image = rng.integers(0, batch, (boxes, 1))
    # Whole numbers times 0.25 fall on halves; some boxes are upside down, and some wholly outside.
    corners = rng.integers(-60, 220, (boxes, 2))
    arrays["boxes"] = np.hstack([image, corners, corners + rng.integers(-20, 160, (boxes, 2))]).astype(np.float32)
    arrays["shares"] = np.hstack([image, rng.uniform(-0.3, 1.3, (boxes, 4))]).astype(np.float32)
    arrays["shares"][0, 1:] = 0, 0, 1, 1
    if wild:
        extremes = np.array([np.nan, np.inf, -np.inf, 3e9, -3e9], np.float32)
        arrays["grid"][:, 1, :5, 0] = arrays["grid"][:, 2, :5, 1] = extremes
        arrays["ties"][0, 1, 3:6, 3:6] = np.nan
        arrays["mask0"][0, 0, 0, :2] = -1, 2**31 - 1
        for name in ("boxes", "shares"):
            arrays[name][1:8, 0] = -1, batch, *extremes
            arrays[name][8:13, 1] = arrays[name][13:18, 4] = extremes
    return arrays


def save(path, nodes, inputs, outputs, weights=(), opset=17):
    """`inputs` and `outputs` are (name, element type, shape)."""
    values = [[helper.make_tensor_value_info(*one) for one in group] for group in (inputs, outputs)]
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in dict(weights).items()]
    opsets = [
        helper.make_opsetid("", opset),
        *(helper.make_opsetid(name, 1) for name in {n.domain for n in nodes} - {""}),
    ]
    graph = helper.make_graph(nodes, path.stem, *values, constants)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), str(path))
    return path


def save_all(path, precision):
    """One graph with every case. Case i's outputs are `i.0` and `i.1`."""
    real = TensorProto.FLOAT16 if precision == "fp16" else TensorProto.FLOAT
    types = {Kind.REAL: real, Kind.COORDINATES: TensorProto.FLOAT, Kind.INDICES: TensorProto.INT64}
    arrays, nodes, sources, results = inputs(), [], {}, []
    for index, case in enumerate(CASES):
        names = [f"{index}.{output}" for output in range(len(case.layer.outputs))]
        nodes.append(helper.make_node(case.operator, case.inputs, names, domain="gridsight", **case.attributes))
        for name, kind in zip(case.inputs, case.layer.inputs):
            sources[name] = name, types[kind], ["R" if arrays[name].ndim == 2 else "N", *arrays[name].shape[1:]]
        results += [(name, types[kind], [None] * 4) for name, kind in zip(names, case.layer.outputs)]
    return save(path, nodes, sources.values(), results)


def assert_matches(case, found, expected, precision):
    """Layers that only select values must be exact."""
    blends = case.operator in ("CropAndResize", "Correlation") or case.attributes.get("mode") == "bilinear"
    tolerance = (1e-3 if precision == "fp16" else 1e-5) if blends else 0
    assert len(found) == len(expected)
    for one, other in zip(found, expected):
        assert one.shape == other.shape, str(case)
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance, err_msg=str(case))
