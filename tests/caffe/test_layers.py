"""Each layer type against OpenCV's Caffe reader, or against NumPy where OpenCV lacks it or departs from Caffe."""

import itertools
import math

import numpy as np
import pytest

from gridsight.engines.network import Network
from tests.caffe.seeded import assert_close, layer, noise, opencv, source, write_pair

SHAPE = (2, 6, 11, 14)
OTHER = layer("TanH", tops="t")
POOLED = layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", tops="p mask")


def conv(parameters, kind="Convolution"):
    return layer(kind, f"convolution_param {{ num_output: 4 {parameters} }}")


def run(tmp_path, text, x, **others):
    weights, arrays = write_pair(tmp_path, source(*x.shape) + text)
    with Network(weights, backend="cpu") as network:
        return network(x=x, **others), arrays


@pytest.mark.parametrize(
    "text",
    [
        conv("kernel_size: 3 pad: 1 stride: 2"),
        conv("kernel_h: 1 kernel_w: 5 pad_h: 0 pad_w: 2 stride_h: 2 stride_w: 1 bias_term: false"),
        conv("kernel_size: 3 kernel_size: 2 dilation: 2 group: 2"),
        conv("kernel_size: 4 stride: 2 pad: 1", "Deconvolution"),
        conv("kernel_size: 3 stride: 2 group: 2 bias_term: false", "Deconvolution"),
        layer("Pooling", "pooling_param { kernel_size: 3 stride: 2 }"),
        layer("Pooling", "pooling_param { kernel_size: 3 stride: 2 ceil_mode: false }"),
        layer("Pooling", "pooling_param { pool: AVE global_pooling: true }"),
        layer("InnerProduct", "inner_product_param { num_output: 5 }"),
        layer("InnerProduct", "inner_product_param { num_output: 5 axis: 2 bias_term: false }"),
        layer("LRN", "lrn_param { local_size: 3 alpha: 0.5 }"),
        layer("LRN", "lrn_param { local_size: 3 alpha: 0.5 norm_region: WITHIN_CHANNEL }"),
        layer("BatchNorm", "batch_norm_param { eps: 0.01 }"),
        layer("Scale", "scale_param { bias_term: true }"),
        layer("ReLU", "relu_param { negative_slope: 0.1 }"),
        *(layer(kind) for kind in ("ReLU", "PReLU", "ELU", "Sigmoid", "TanH", "AbsVal", "BNLL", "Softmax", "Flatten")),
        layer("Power", "power_param { power: 2 scale: 0.5 shift: -1 }"),
        layer("Exp", "exp_param { base: 2 scale: 0.5 shift: -1 }"),
        layer("Softmax", "softmax_param { axis: -1 }"),
        OTHER + layer("Eltwise", "", "x t"),
        OTHER + layer("Eltwise", "eltwise_param { coeff: 2 coeff: -1 }", "x t"),
        OTHER + layer("Eltwise", "eltwise_param { operation: PROD }", "x t x"),
        OTHER + layer("Eltwise", "eltwise_param { operation: MAX }", "x t"),
        OTHER + layer("Concat", "concat_param { axis: 3 }", "x t"),
        OTHER + layer("Concat", "concat_param { axis: 0 }", "x t"),
        layer("Slice", "slice_param { slice_point: 1 }", tops="a b") + layer("Concat", "", "b a"),
        layer("Slice", "", tops="a b c") + layer("Concat", "", "c a b"),
        layer("Split", "", tops="a b") + layer("Eltwise", "", "a b"),
        POOLED.replace('top: "mask"', "") + layer("Crop", "crop_param { offset: 1 offset: 3 }", "x p"),
        layer("Permute", "permute_param { order: 0 order: 2 order: 3 order: 1 }"),
        layer("Reshape", "reshape_param { shape { dim: 0 dim: 2 dim: -1 dim: 0 } }"),
        layer("Reshape", "reshape_param { shape { dim: -1 dim: 14 } }"),
        layer("Reshape", "reshape_param { shape { dim: 4 dim: -1 } }"),
        layer("Reshape", "reshape_param { shape { dim: 2 dim: 3 } axis: 1 num_axes: 1 }"),
    ],
    ids=lambda text: " ".join(text.rsplit("type:", 1)[1].split()),
)
def test_layer_matches_opencv(tmp_path, text):
    x = noise(*SHAPE)
    found, _ = run(tmp_path, text, x)
    assert_close(found["y"], opencv(tmp_path / "net.caffemodel", {"x": x}, ["y"])[0])


def channels(vector):
    return vector.reshape(-1, 1, 1)


BY_DEFINITION = [
    (layer("Tile", "tile_param { tiles: 3 }"), lambda x: np.tile(x, (1, 3, 1, 1))),
    (layer("Tile", "tile_param { axis: -1 tiles: 2 }"), lambda x: np.tile(x, 2)),
    (layer("Tile", "tile_param { axis: 0 tiles: 2 }"), lambda x: np.concatenate([x, x])),
    (layer("Upsample", "upsample_param { scale: 2 }"), lambda x: x.repeat(2, 2).repeat(2, 3)),
    (layer("Upsample", "upsample_param { scale_h: 3 scale_w: 7 }"), lambda x: x.repeat(3, 2).repeat(7, 3)),
    (layer("Upsample", "upsample_param { pad_out_h: true }"), lambda x: x.repeat(2, 2).repeat(2, 3)[:, :, :-1]),
    (layer("BN", "bn_param { bn_mode: INFERENCE }"), lambda x, gain, bias: x * channels(gain) + channels(bias)),
    (
        layer("BatchNorm", "batch_norm_param { scale_bias: true }"),
        lambda x, mean, var, _, gain, bias: (
            (x - channels(mean)) * channels(gain / np.sqrt(var + 1e-5)) + channels(bias)
        ),
    ),
    (layer("Bias", "bias_param { axis: 2 num_axes: -1 }"), lambda x, bias: x + bias),
    (
        layer("Pooling", "pooling_param { global_pooling: true }", tops="g")
        + layer("Flatten", "", "g", "f")
        + layer("Scale", "scale_param { axis: 0 }", "x f"),
        lambda x: x * x.max((2, 3), keepdims=True),
    ),
    (layer("PReLU", "prelu_param { channel_shared: true }"), lambda x, slope: np.where(x > 0, x, x * slope)),
    (
        layer("InnerProduct", "inner_product_param { num_output: 5 transpose: true }"),
        lambda x, w, b: x.reshape(2, -1) @ w + b,
    ),
    (layer("Log", "log_param { base: 10 scale: 2 shift: 20 }"), lambda x: np.log10(2 * x + 20)),
    (layer("Clip", "clip_param { min: -1 max: 0.5 }"), lambda x: x.clip(-1, 0.5)),
    (
        layer("LRN", "lrn_param { local_size: 11 alpha: 0.5 k: 2 }"),
        lambda x: x / (2 + 0.5 / 11 * (x**2).sum(1, keepdims=True)) ** 0.75,
    ),
    (layer("Dropout"), lambda x: x),
    (layer("Dropout", "dropout_param { dropout_ratio: 0.25 scale_train: false }"), lambda x: x * 0.75),
    (layer("ArgMax", "argmax_param { axis: 1 }"), lambda x: x.argmax(1)[:, None]),
    (layer("ArgMax", "argmax_param { axis: 1 top_k: 2 out_max_val: true }"), lambda x: -np.sort(-x, 1)[:, :2]),
    (
        layer("ArgMax", "argmax_param { out_max_val: true }"),
        lambda x: np.stack([x.reshape(2, -1).argmax(1), x.max((1, 2, 3))], 1)[..., None, None],
    ),
    (
        OTHER
        + layer("Correlation", "correlation_param { max_displacement: 0 }", "x t", "c")
        + layer("AbsVal", "", "c"),
        lambda x: (x * np.tanh(x)).mean(1, keepdims=True),
    ),
]


@pytest.mark.parametrize(("text", "definition"), BY_DEFINITION, ids=range(len(BY_DEFINITION)))
def test_layer_matches_its_definition(tmp_path, text, definition):
    x = noise(*SHAPE)
    found, arrays = run(tmp_path, text, x)
    assert_close(found["y"], definition(x, *arrays.get("y", [])))


def caffe_windows(size, kernel, stride, pad):
    """Rounded up, less a last window that would start in the padding. Each is clipped to the padded size."""
    count = math.ceil((size + 2 * pad - kernel) / stride) + 1
    count -= pad > 0 and (count - 1) * stride >= size + pad
    return [(start, min(start + kernel, size + pad)) for start in range(-pad, count * stride - pad, stride)]


@pytest.mark.parametrize(
    ("kernel", "stride", "pad"), [(2, 2, 0), (3, 2, 0), (3, 2, 1), (2, 2, 1), (3, 3, 2), (5, 4, 1)]
)
def test_pooling_rounds_pads_and_divides_as_caffe_does(tmp_path, kernel, stride, pad):
    x, window = noise(*SHAPE), f"kernel_size: {kernel} stride: {stride} pad: {pad}"
    text = layer("Pooling", f"pooling_param {{ {window} }}", tops="largest mask")
    found, _ = run(tmp_path, text + layer("Pooling", f"pooling_param {{ pool: AVE {window} }}", tops="mean"), x)
    rows, columns = (caffe_windows(size, kernel, stride, pad) for size in SHAPE[2:])
    assert found["mean"].shape == found["largest"].shape == (*SHAPE[:2], len(rows), len(columns))
    for (i, (top, bottom)), (j, (left, right)) in itertools.product(enumerate(rows), enumerate(columns)):
        pixels = x[:, :, max(top, 0) : bottom, max(left, 0) : right]
        np.testing.assert_array_equal(found["largest"][..., i, j], pixels.max((2, 3)))
        np.testing.assert_allclose(
            found["mean"][..., i, j], pixels.sum((2, 3)) / (bottom - top) / (right - left), atol=1e-5
        )
    picked = np.take_along_axis(x.reshape(2, 6, -1), found["mask"].reshape(2, 6, -1), 2)
    np.testing.assert_array_equal(picked.ravel(), found["largest"].ravel())


@pytest.mark.parametrize(("size", "height"), [("upsample_h: 11 upsample_w: 14", 11), ("pad_out_h: true", 11), ("", 12)])
def test_upsample_puts_each_value_back_where_the_mask_says(tmp_path, size, height):
    x = noise(*SHAPE)
    found, _ = run(tmp_path, POOLED + layer("Upsample", f"upsample_param {{ {size} }}", "p mask"), x)
    padded = np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=-np.inf)
    peaks = padded.reshape(2, 6, 6, 2, 7, 2).max((3, 5)).repeat(2, 2).repeat(2, 3)
    assert list(found) == ["y"]
    np.testing.assert_array_equal(found["y"], np.where(padded == peaks, padded, 0)[:, :, :height])


def test_a_layer_sees_a_blob_as_the_in_place_layers_before_it_left_it(tmp_path):
    text = OTHER + layer("Power", "", "t", "early") + layer("ReLU", "", "t", "t", "in place") + layer("Power", "", "t")
    x = noise(*SHAPE)
    found, _ = run(tmp_path, text + layer("AbsVal", "", "x", "x"), x)
    assert list(found) == ["early", "y", "x_out"]
    assert_close(found["early"], np.tanh(x))
    assert_close(found["y"], np.maximum(np.tanh(x), 0))
    assert_close(found["x_out"], np.abs(x))
