import numpy as np
import pytest

from gridsight import Detector
from gridsight.core.errors import SettingsError
from gridsight.settings.configs import is_model_config, read_model_config
from gridsight.settings.model import ClassRules
from tests.stubs import grids, write_model, write_one_box_model

PICTURE = np.zeros((480, 640, 3), np.uint8)
A, NEAR_A, B, C = (100, 100, 160, 220), (104, 100, 164, 220), (400, 300, 440, 340), (10, 10, 60, 60)
VOTES = [(0, 10, 8, 0.75, A), (0, 10, 9, 0.25, NEAR_A), (0, 20, 26, 0.5, B), (0, 2, 2, 0.125, C), (1, 2, 2, 0.3, C)]


@pytest.mark.parametrize(
    ("properties", "attributes", "expected"),
    [
        ("cluster-mode=4", "", [A, B, C, NEAR_A]),
        ("cluster-mode=4", "post-cluster-threshold=0.9", [A, B, C, NEAR_A]),
        ("cluster-mode=2", "", [A, B, C]),
        ("cluster-mode=2", "pre-cluster-threshold=0.5", [A, B]),
        ("cluster-mode=2", "threshold=0.5", [A, B]),
        ("cluster-mode=2", "post-cluster-threshold=0.5", [A]),
        ("cluster-mode=2", "nms-iou-threshold=0.9", [A, B, C, NEAR_A]),
        ("cluster-mode=2", "topk=1", [A, C]),
        ("cluster-mode=2", "topk=0", []),
        ("cluster-mode=2", "detected-min-w=45\ndetected-max-h=100", [C]),
        ("cluster-mode=2", "roi-top-offset=20\nroi-bottom-offset=150", [A]),
        ("cluster-mode=2", "topk=1\n[class-attrs-1]\npre-cluster-threshold=0.4", [A]),
        ("cluster-mode=2\nfilter-out-class-ids=0;", "", [C]),
        ("cluster-mode=2\nnum-detected-classes=1", "", [A, B]),
        ("cluster-mode=1", "eps=0.3\nminBoxes=2", [(101, 100, 161, 220)]),
        ("enable-dbscan=1", "eps=0.3\nminBoxes=1\npost-cluster-threshold=0.5", [(101, 100, 161, 220), B]),
        ("cluster-mode=1", "eps=0.3\nminBoxes=1\ndbscan-min-score=0.6", [(101, 100, 161, 220)]),
        ("cluster-mode=1", "eps=0.3", [A, B, C, NEAR_A]),
        ("cluster-mode=3", "eps=0.3\nminBoxes=2\ndbscan-min-score=5", [A]),
        ("cluster-mode=3\nenable-dbscan=1", "eps=0.3", [A, B, C]),
        ("", "eps=0.2\ngroup-threshold=1\ntopk=0", [(102, 100, 162, 220)]),
        ("", "", [A, B, C]),
    ],
)
def test_a_config_gives_the_boxes_that_it_means(nvinfer, tmp_path, properties, attributes, expected):
    write_model(tmp_path / "model.onnx", *grids(VOTES, classes=2))
    with Detector(config=nvinfer(f"{properties}\n[class-attrs-all]\n{attributes}"), backend="cpu") as detector:
        # OpenCV's grouping truncates, so a box a hair under a whole pixel moves.
        tolerance = 1 if "group-threshold" in attributes else 0.01
        np.testing.assert_allclose(detector(PICTURE).boxes, np.reshape(expected, (-1, 4)), atol=tolerance)


def test_absent_keys_take_deepstreams_defaults_and_not_ours(nvinfer):
    settings = read_model_config(nvinfer("cluster-mode=2"))
    assert (settings.scale, settings.filter, settings.precision, settings.nms_iou) == (1, "nearest", "fp32", 0.3)
    assert settings.model_fields_set >= ClassRules.model_fields.keys()


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("model-color-format=1\noffsets=1;2.5;3;", {"channel_order": "bgr", "mean": [1, 2.5, 3]}),
        ("maintain-aspect-ratio=true\nscaling-filter=1", {"resize": "letterbox", "filter": "bilinear"}),
        ("maintain-aspect-ratio=1\nsymmetric-padding=1", {"resize": "letterbox-center"}),
        ("symmetric-padding=1", {"resize": "stretch"}),
        ("enable-dla=1\nuse-dla-core=1\nnetwork-mode=2", {"device": ["dla1"], "precision": "fp16"}),
        ("gpu-id=1\nnetwork-mode=3\nint8-calib-file=c.bin", {"device": ["gpu1"], "precision": "int8"}),
        ("net-scale-factor=2\n[class-attrs-all]\n[property]\nnet-scale-factor=0.5", {"scale": 0.5}),
    ],
)
def test_properties(nvinfer, lines, expected):
    assert read_model_config(nvinfer(lines)).model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("network-type=2", "segmentation"),
        ("is-classifier=1", "classifier"),
        ("parse-bbox-func-name=NvDsInferParseYolo", "custom parser"),
        ("output-blob-names=BatchedNMS", "not a DetectNet"),
        ("mean-file=mean.ppm", "offsets"),
        ("network-input-order=1", "NCHW"),
        ("input-tensor-from-meta=1", "nvdspreprocess"),
        ("scaling-filter=2", r"scaling-filter=2.*1 \(bilinear\)"),
        ("cluster-mode=5", "cluster-mode=5"),
        ("net-scale-factor=0,0039", "decimal point"),
        ("net-scale-factor=nan", "finite"),
        ("network-mode=2 # FP16", "lines of their own"),
        ("Cluster-Mode=2", "write 'cluster-mode'"),
        ("num-detected-classes=0", "must set num-detected-classes"),
        ("just words", "key=value"),
        ("[class-attrs-2]", "no such class"),
        ("[Class-Attrs-1]", "write 'class-attrs-1'"),
        ("[class-attrs-0]\ntopk=-1", r"class-attrs-0\] topk=-1"),
        ("[class-attrs-all]\nnms-iou-threshold=50", "from 0 to 1"),
        ("crop-objects-to-roi-boundary=1\n[class-attrs-all]\nroi-top-offset=9", "crop-objects"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_cause(nvinfer, lines, cause):
    with pytest.raises(SettingsError, match=cause):
        read_model_config(nvinfer(lines))


@pytest.mark.parametrize(
    ("lines", "words"),
    [("interval=4", "interval"), ("clustermode=2", "did you mean 'cluster-mode'")],
)
def test_what_differs_from_the_file_is_said(nvinfer, caplog, lines, words):
    read_model_config(nvinfer(lines))
    assert words in caplog.text


def test_yaml_says_the_same_as_ini(nvinfer, tmp_path):
    ini = nvinfer("offsets=1;2;3\nfilter-out-class-ids=1\ncluster-mode=2\n[class-attrs-0]\ntopk=5")
    yaml = tmp_path / "pgie.yml"
    yaml.write_text(
        "property:\n  num-detected-classes: 2\n  onnx-file: 'model.onnx'\n  offsets: 1;2;3\n"
        "  filter-out-class-ids: 1\n  cluster-mode: 2  # NMS\nclass-attrs-all:\nclass-attrs-0:\n  topk: 5\n"
    )
    assert read_model_config(yaml) == read_model_config(ini)


def test_paths_start_at_the_real_file(nvinfer, tmp_path):
    link = tmp_path / "elsewhere/link.txt"
    link.parent.mkdir()
    link.symlink_to(nvinfer("labelfile-path=50% été.txt"))
    assert read_model_config(link).labels == tmp_path / "50% été.txt"


@pytest.mark.parametrize(
    ("names", "listed"),
    [
        (("x", "my_cov", "my_bbox"), "my_bbox;my_cov"),
        (("x", "output_cov/Sigmoid:0", "output_bbox/BiasAdd:0"), "conv2d_bbox;conv2d_cov/Sigmoid"),
    ],
)
def test_outputs_are_found_under_new_and_stale_names(nvinfer, tmp_path, names, listed):
    write_one_box_model(tmp_path / "model.onnx", names=names)
    with Detector(config=nvinfer(f"output-blob-names={listed}"), backend="cpu") as detector:
        assert len(detector(PICTURE)) == 1


def test_other_files_are_told_apart(tmp_path):
    (tmp_path / "own.yaml").write_text("version: 1\nmodels:\n  - model: a.onnx\n")
    (tmp_path / "net.prototxt").write_text('layer { name: "data" type: "Input" }')
    for path in (tmp_path / "own.yaml", tmp_path / "net.prototxt", write_one_box_model(tmp_path / "m.onnx"), tmp_path):
        assert not is_model_config(path)
        with pytest.raises(SettingsError, match=path.name):
            read_model_config(path)


def test_an_application_config_points_to_its_detectors(tmp_path):
    (tmp_path / "app.txt").write_text("[application]\n[primary-gie]\nconfig-file=config_infer_primary.txt\n")
    with pytest.raises(SettingsError, match=r"deepstream-app.*config_infer_primary"):
        read_model_config(tmp_path / "app.txt")
