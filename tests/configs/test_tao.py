import numpy as np
import pytest

from gridsight import Detector
from gridsight.core.errors import SettingsError
from gridsight.settings.configs import read_model_config
from tests.stubs import grids, write_model

CELLS = "coverage_threshold: 0.005 minimum_bounding_box_height: 4"
DBSCAN = "dbscan_eps: 0.3 dbscan_min_samples: 1 dbscan_confidence_threshold: 0.9"
BEST, LONE = (302, 142, 362, 262), (620, 300, 680, 400)


@pytest.fixture
def detect(tmp_path):
    """The expected boxes are what TAO Deploy's postprocessor returns for these cells."""
    votes = [(10, 20, 0.6, (300, 140, 360, 260)), (10, 21, 0.9, BEST), (11, 20, 0.5, (298, 138, 358, 258))]
    votes = [(0, *vote) for vote in (*votes, (20, 40, 0.95, LONE))]
    model = write_model(tmp_path / "model.onnx", *grids(votes, 2, (960, 544)), size=(960, 544))

    def run(text, **options):
        (tmp_path / "spec.txt").write_text(text)
        with Detector(model, config=tmp_path / "spec.txt", backend="cpu", **options) as detector:
            return detector(np.zeros((544, 960, 3), np.uint8))

    return run


def inference(car="", clustering="", handler="", key="car"):
    return f"""
    inferencer_config {{ target_classes: ["car", "bus"] tensorrt_config {{ trt_engine: "/gone.trt" }} }}
    bbox_handler_config {{
      {handler}
      classwise_bbox_handler_config {{ key: "bus" value {{ clustering_config {{ clustering_algorithm: NMS }} }} }}
      classwise_bbox_handler_config {{
        key: "{key}" value: {{ {car} clustering_config {{ {CELLS} {DBSCAN} nms_iou_threshold: 0.5 {clustering} }} }}
      }}
    }}"""


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (inference(), [(300.4, 140.4, 360.4, 260.4)]),
        (inference(key="default"), [(300.4, 140.4, 360.4, 260.4)]),
        (inference(handler='wandb_config { project: "x" }'), [(300.4, 140.4, 360.4, 260.4)]),
        (inference(clustering="clustering_algorithm: NMS"), [LONE, BEST]),
        (inference(clustering="clustering_algorithm: 1 nms_confidence_threshold: 0.9"), [LONE]),
        (inference(clustering="clustering_algorithm: HYBRID"), [BEST]),
        (inference(clustering="dbscan_confidence_threshold: 2.1"), []),
        (inference(clustering="dbscan_confidence_threshold: 0", car="confidence_threshold: 2.1"), []),
        (inference(clustering="minimum_bounding_box_height: 121"), []),
        (inference(handler='postproc_classes: "bus"'), []),
    ],
    ids=range(10),
)
def test_an_inference_spec_gives_taos_boxes(detect, spec, expected):
    np.testing.assert_allclose(detect(spec).boxes, np.reshape(expected, (-1, 4)), atol=0.01)


def test_output_map_renames_a_class(detect):
    assert detect(inference(car='output_map: "automobile"')).labels == ["automobile"]


def test_a_clustering_spec_goes_by_name_and_keeps_only_its_classes(detect):
    spec = f'classwise_clustering_config {{ key: "car" value: {{ {CELLS} dbscan_config {{ {DBSCAN} }} }} }}'
    assert detect(spec, labels=["Car", "bus"]).labels == ["Car"]
    assert detect(spec, labels=["bus", "car"]).labels == []
    with pytest.raises(SettingsError, match="no class 'car'"):
        detect(spec, labels=["bus", "van"])


def test_a_training_spec_gives_class_order_and_box_coding(tmp_path):
    (tmp_path / "train.txt").write_text("""
    random_seed: 42
    training_config { regularizer { type: L1 weight: 3e-09 } }
    model_config { arch: "resnet" objective_set { bbox { scale: 50 offset: 1 } cov {} } }
    cost_function_config { target_classes { name: "z" class_weight: 1 } target_classes { name: "a" } }
    postprocessing_config {
      target_class_config { key: "a" value { clustering_config { dbscan_eps: 0.1 } } }
      target_class_config { key: "z" value { clustering_config { dbscan_eps: 0.2 } } }
    }""")
    settings = read_model_config(tmp_path / "train.txt")
    assert (settings.labels, settings.box_scale, settings.box_offset) == (["z", "a"], 50, 1)
    assert [(r.eps, r.threshold, r.min_coverage_sum) for r in settings.rules(["z", "a"])] == [(0.2, 0, 0), (0.1, 0, 0)]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (inference(car='confidence_model: "mean_cov"'), "mean_cov"),
        (inference(clustering="dbscan_epsilon: 0.3"), "dbscan_epsilon"),
        (inference(clustering="clustering_algorithm: KMEANS"), "KMEANS"),
        (inference(clustering="clustering_algorithm: 7"), "7"),
        (inference(clustering="dbscan_eps: 0"), "dbscan_eps"),
        (inference(key="van"), "class 'car'"),
        (inference()[:-9], "not a valid TAO"),
    ],
    ids=range(7),
)
def test_a_spec_that_cannot_be_followed_is_refused(detect, spec, cause):
    with pytest.raises(SettingsError, match=cause):
        detect(spec)
