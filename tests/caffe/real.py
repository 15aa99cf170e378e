"""Published prototxts. The slowest are shrunk, unless GRIDSIGHT_TEST_FULL_SIZE is set."""

import os

# 72 x 96 keeps the odd heights of 360 x 480.
_SEGNET = {"dim: 360": "dim: 72", "dim: 480": "dim: 96"}
_SMALLER = {
    "segnet_basic_camvid": _SEGNET,
    "segnet_driving_webdemo": {**_SEGNET, "_h: 23": "_h: 5", "_w: 30": "_w: 6", "_h: 45": "_h: 9", "_w: 60": "_w: 12"},
    "enet_deploy_final": {"dim: 512": "dim: 128", "dim: 1024": "dim: 256"},
    "fast_rcnn_vgg_cnn_m_test": {"num_output: 4096": "num_output: 128"},
}


def prototxt(data, name):
    text = (data / f"caffe/{name}.prototxt").read_text()
    for old, new in () if os.environ.get("GRIDSIGHT_TEST_FULL_SIZE") else _SMALLER.get(name, {}).items():
        assert old in text
        text = text.replace(old, new)
    return text
