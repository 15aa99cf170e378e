import json
import re

import cv2
import numpy as np
import onnx
import pytest

from gridsight import Detector
from gridsight.core.errors import ModelError
from gridsight.engines.caffe import read_caffe
from gridsight.engines.network import Network
from tests.caffe import real
from tests.caffe.seeded import assert_close, layer, noise, opencv, source, write_pair, write_weights
from tests.plugins.conftest import headers  # noqa: F401 (a fixture)

PHOTO = "images/people/000000252219.jpg"
FACE_WEIGHTS = "models/facedetectnet/snapshot_iter_135870.caffemodel"


@pytest.fixture(scope="module")
def faces(data, backend):
    with Detector(data / FACE_WEIGHTS, backend=backend, precision="fp32", max_batch=1) as detector:
        yield detector


def test_facedetectnet_finds_the_three_faces(data, faces):
    boxes = faces(data / PHOTO).boxes
    centers = sorted(((boxes[:, :2] + boxes[:, 2:]) / 2).tolist())
    np.testing.assert_allclose(centers, [[91, 188], [355, 194], [544, 191]], atol=4)


def test_facedetectnet_matches_opencv(data, faces, tmp_path):
    text, weights = (data / FACE_WEIGHTS).with_name("deploy.prototxt").read_text(), tmp_path / "net.caffemodel"
    weights.with_suffix(".prototxt").write_text(text[: text.rindex("layer {")])  # OpenCV has no Python layer
    weights.symlink_to(data / FACE_WEIGHTS)
    batch = cv2.dnn.blobFromImage(cv2.imread(str(data / PHOTO)), size=(600, 480))
    for found, expected in zip(faces.model.infer(batch), opencv(weights, {"data": batch}, ["coverage/sig", "bboxes"])):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("resnet10", {"conv2d_bbox": "conv2d_bbox", "conv2d_cov/Sigmoid": "conv2d_cov/Sigmoid"}),
        ("fd_lpd", {"output_bbox": "concatenate_bbox", "output_cov": "concatenate_cov"}),
        ("detectnet_googlenet_deploy_600", {"coverage": "coverage/sig", "bboxes": "bboxes"}),
        ("fast_rcnn_vgg_cnn_m_test", {"bbox_pred": "bbox_pred", "cls_prob": "cls_prob"}),
    ],
)
def test_network_matches_opencv(data, tmp_path, name, layers):
    weights, _ = write_pair(tmp_path, real.prototxt(data, name).replace(" k: 2", " k: 1"))  # OpenCV ignores LRN's k
    with Network(weights, backend="cpu") as network:
        inputs = {
            tensor.name: noise(1, *tensor.shape[1:]) * 30 + 100 * ("googlenet" in name)
            for tensor in network.inputs.values()
        }
        if "rois" in inputs:
            inputs["rois"] = np.array([[0, 0, 0, 223, 223], [0, 30, 51, 150, 110], [0, 100, 7, 190, 60]], np.float32)
        found = network(inputs)
    assert found.keys() == layers.keys()
    for blob, expected in zip(layers, opencv(weights, inputs, layers.values())):
        assert_close(found[blob], expected)
    graph = read_caffe(weights)
    onnx.checker.check_model(graph, full_check=True)
    codings = [json.loads(entry.value)["box_coding"] for entry in graph.metadata_props]
    assert codings == ["digits"] * ("googlenet" in name)


@pytest.mark.parametrize(
    ("name", "unknown"),
    [
        ("faster_rcnn_vgg16_test", ["Python/ProposalLayer"]),
        ("hydraplus_train_val_a0", ["HumanAttData"] + ["NNInterp"] * 8),
    ],
)
def test_private_layers_are_listed(data, tmp_path, name, unknown):
    with pytest.raises(ModelError) as error:
        write_pair(tmp_path, real.prototxt(data, name))
    assert re.findall(r"' of type (\S+)", str(error.value)) == unknown


def test_a_detector_may_hold_a_custom_layer(tmp_path):
    """Coverage is the mean square of the pixel, and every cell's box is 10 pixels wide and high."""
    box = "convolution_param { num_output: 4 kernel_size: 1 }"
    text = source(1, 3, 16, 16) + layer("Correlation", "", "x x", "coverage") + layer("Convolution", box, "x", "bboxes")
    weights, _ = write_pair(tmp_path, text)
    write_weights(weights, {"bboxes": [np.zeros((4, 3, 1, 1), np.float32), np.array([0, 0, 10, 10], np.float32)]})
    picture = np.zeros((16, 16, 3), np.uint8)
    picture[2, 3] = 1
    with Detector(weights, backend="cpu", clustering="none") as detector:
        assert detector(picture).boxes.tolist() == [[3, 2, 13, 12]]


@pytest.mark.gpu
@pytest.mark.usefixtures("headers")
def test_segnet_and_other_layers_give_the_same_on_the_gpu(data, tmp_path):
    """One engine, and a slim SegNet, as builds are slow."""
    segnet = real.prototxt(data, "segnet_basic_camvid").replace("num_output: 64", "num_output: 8")
    window = "kernel_size: 3 stride: 2 pad: 1"
    shapes = "shape { dim: 1 dim: 6 dim: 11 dim: 14 } shape { dim: 1 dim: 5 }"
    others = [
        layer("Input", f"input_param {{ {shapes} }}", "", "x rois"),
        layer("Tile", "tile_param { tiles: 3 }", tops="tiled"),
        layer("Upsample", "upsample_param { scale: 2 }", tops="doubled"),
        layer("Pooling", f"pooling_param {{ pool: AVE {window} }}", tops="mean"),
        layer("Pooling", f"pooling_param {{ {window} }}", tops="largest mask"),
        layer("ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 3 }", "x rois", "pieces"),
    ]
    weights, _ = write_pair(tmp_path, "\n".join([segnet, *others]))
    with Network(weights, backend="cpu") as cpu, Network(weights, precision="fp32", max_batch=2, max_boxes=3) as gpu:
        inputs = {
            "data": noise(2, *cpu.inputs["data"].shape[1:]) * 60,
            "x": noise(2, 6, 11, 14),
            "rois": [[0, 1, 2, 9, 8], [1, 0, 0, 13, 10], [1, 5, 4, 30, 6]],
        }
        expected, found = cpu(inputs), gpu(inputs)
    labels = expected.pop("argmax")
    assert np.unique(labels, return_counts=True)[1].max() < 0.9 * labels.size
    assert (found["argmax"] == labels).mean() > 0.98  # a near tie in a pooling window can fall the other way
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4, err_msg=name)
