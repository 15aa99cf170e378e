"""What new users get wrong is refused with the remedy."""

import json
from pathlib import Path

import pytest

from tests import stubs

FILES = {
    "nvinfer.txt": "[property]\nonnx-file=net.onnx\nnum-detected-classes=1\n",
    "nvinfer.yml": "property:\n  onnx-file: net.onnx\n  num-detected-classes: 1\n",
    "percent.yaml": "models: [{classes: {plate: {coverage_threshold: 50}}}]",
    "name.yaml": "models: [peoplenet]",
    "events.yaml": "events: true",
}


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("inspect --threshold 50", "threshold: Input should be less than or equal to 1"),
        ("inspect --config percent.yaml", "coverage_threshold: Input should be less than or equal to 1"),
        ("inspect --config nvinfer.txt", "pass it as --model-config"),
        ("inspect --config nvinfer.yml", "pass it as --model-config"),
        ("inspect --model nvinfer.txt", "pass it as --model-config"),
        ("inspect --config name.yaml", "models.0: must be a dictionary, as in"),
        ("inspect --config events.yaml", "events: must be a dictionary, as in"),
        ("serve events.yaml --max-fps 0", "--config events.yaml"),
        ("detect clip.mp4 --line door:100,300,700,300", "not pixels"),
    ],
)
def test_a_mistake_is_refused_with_the_remedy(gridsight, arguments, remedy):
    for name, text in FILES.items():
        Path(name).write_text(text)
    done = gridsight(*arguments.split())
    assert done.code == 2 and remedy in done.err


def test_the_built_in_model_answers_to_the_name_that_it_is_shown_by(gridsight):
    shown = json.loads(gridsight("inspect", "--json").out)
    assert json.loads(gridsight("inspect", "--json", "--model", shown["name"]).out) == shown


@pytest.mark.parametrize("key", ["pre-cluster-threshold", "post-cluster-threshold"])
def test_a_configs_threshold_above_1_is_no_mistake_but_turns_the_class_off(gridsight, key):
    stubs.write_one_box_model("net.onnx")
    Path("nvinfer.txt").write_text(f"{FILES['nvinfer.txt']}cluster-mode=2\n[class-attrs-0]\n{key}=1.1\n")
    [rules] = json.loads(gridsight("inspect", "nvinfer.txt", "--json").out)["settings"]["classes"].values()
    assert not rules["enabled"]
