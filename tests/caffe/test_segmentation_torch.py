"""SegNet and ENet, which OpenCV cannot read, against PyTorch's layers."""

import numpy as np
import pytest

from gridsight.engines.caffe.prototxt import Prototxt
from gridsight.engines.network import Network
from tests.caffe import real
from tests.caffe.seeded import noise, write_pair

torch = pytest.importorskip("torch", reason="needs PyTorch")
F = torch.nn.functional


def in_pytorch(kind, message, weights, x, *others):
    if kind in ("Convolution", "Deconvolution"):
        p = message.convolution_param
        window = {"stride": [*p.stride] or 1, "padding": [*p.pad] or (p.pad_h, p.pad_w), "dilation": [*p.dilation] or 1}
        return (F.conv2d if kind == "Convolution" else F.conv_transpose2d)(x, *weights, **window)
    if kind == "Pooling":
        p = message.pooling_param
        return F.max_pool2d(x, p.kernel_size[0], p.stride[0], ceil_mode=True, return_indices=True)
    if kind == "Upsample":
        p = message.upsample_param
        return F.max_unpool2d(x, *others, 2, output_size=(p.upsample_h or 2 * x.shape[2] - p.pad_out_h, 2 * x.shape[3]))
    lrn = message.lrn_param
    return {
        "BN": lambda: x * weights[0][:, None, None] + weights[1][:, None, None],
        "ReLU": lambda: x.relu(),
        "PReLU": lambda: F.prelu(x, *weights),
        "LRN": lambda: F.local_response_norm(x, lrn.local_size, lrn.alpha, lrn.beta),
        "Concat": lambda: torch.cat([x, *others], 1),
        "Eltwise": lambda: x + others[0],
    }[kind]()


@pytest.mark.parametrize("name", ["segnet_basic_camvid", "segnet_driving_webdemo", "enet_deploy_final"])
def test_network_matches_pytorch(data, tmp_path, name):
    # A second reader of the scores makes them an output beside the labels.
    text = real.prototxt(data, name)
    (tmp_path / "plain.prototxt").write_text(text)
    layers = [layer for layer in Prototxt(tmp_path / "plain.prototxt").layers if layer.type not in ("Input", "ArgMax")]
    last = layers[-1].tops[0]
    weights, arrays = write_pair(tmp_path, f'{text}\nlayer {{ type: "Split" bottom: "{last}" top: "scores" }}')
    with Network(weights, backend="cpu") as network:
        pictures = noise(1, *network.inputs["data"].shape[1:]) * 60
        found = network(data=pictures)

    blobs = {"data": torch.from_numpy(pictures)}
    for layer in layers:
        own = [torch.from_numpy(array) for array in arrays.get(layer.name, [])]
        result = in_pytorch(layer.type, layer.message, own, *(blobs[bottom] for bottom in layer.bottoms))
        blobs.update(zip(layer.tops, result if isinstance(result, tuple) else [result]))
    expected = blobs[last].numpy()
    assert found["scores"].shape == expected.shape
    # A near tie in a pooling window can fall the other way, and changes the pixels round it.
    assert (np.abs(found["scores"] - expected) < 1e-2 * expected.std((2, 3), keepdims=True)).mean() > 0.97
    if "argmax" in found:
        np.testing.assert_array_equal(found["argmax"][:, 0], found["scores"].argmax(1))
