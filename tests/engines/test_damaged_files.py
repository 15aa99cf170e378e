"""A damaged file gives a result or one of gridsight's errors, and soon. GRIDSIGHT_SOAK=1 tries many more."""

import os
import random
from contextlib import closing, suppress

import numpy as np
import onnx
import pytest
from PIL import Image

from gridsight import Detector, Frame, GridsightError, Network
from gridsight.core.errors import ModelError, TooLargeError
from gridsight.core.job import Job
from gridsight.engines.model import Model
from gridsight.media.photos import Photo
from gridsight.pipeline.doctor.networks import custom_layers
from gridsight.settings.model import ModelSettings
from tests.caffe.seeded import layer, source, write_pair
from tests.engines.test_photos import saved
from tests.stubs import grids, write_model, write_one_box_model

TRIES = 20_000 if os.environ.get("GRIDSIGHT_SOAK") else 150
JPEG = saved(Image.new("RGB", (64, 64)), "JPEG")


def survives(path, use):
    """`use` meets the file whole, and then with a few bytes changed, again and again."""
    use()
    whole, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(TRIES):
        damaged = bytearray(whole)
        for at in rng.sample(range(len(whole)), rng.choice([1, 1, 3])):
            damaged[at] = rng.choice([0, 1, 127, 255, damaged[at] ^ 1 << rng.randrange(8)])
        path.write_bytes(damaged)
        refused += 1
        with suppress(GridsightError):
            use()
            refused -= 1
    assert 0 < refused < TRIES


def detect(path):
    with closing(Model(ModelSettings(model=path, backend="cpu"))) as model:
        (found,) = model.detect([Job(Frame.from_array(np.full((20, 30, 3), 200, np.uint8)))])
    assert np.isfinite(found.boxes).all()


def test_an_onnx_detector(tmp_path, capsys):
    path = write_model(tmp_path / "m.onnx", *grids([(0, 0, 0, 1, (1, 1, 9, 9))], size=(32, 16)), size=(32, 16))
    model = onnx.load(str(path))
    model.metadata_props.add(key="gridsight", value='{"labels": ["a"]}')
    weight = model.graph.initializer[2]
    model.graph.node.insert(0, onnx.helper.make_node("Cast", ["half"], [weight.name], to=onnx.TensorProto.FLOAT))
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight).astype(np.float16), "half"))
    onnx.save(model, str(path))
    survives(path, lambda: detect(path))
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: graph.initializer[2].dims.extend([0] * 40), "44 axes"),
        (lambda graph: graph.initializer[2].dims.append(8), "cannot reshape"),
        (lambda graph: graph.node.add(op_type="Correlation"), "has no output"),
        (lambda graph: graph.node[0].attribute[1].ints.__setitem__(0, 0), "stride under 1"),
        (lambda graph: graph.node.add(op_type="Cast", output=["lost"]), "not a whole ONNX file"),
        (lambda graph: setattr(graph.input[0].type.tensor_type, "elem_type", 65), "types are damaged"),
    ],
)
def test_rare_damage(tmp_path, damage, message):
    path = write_one_box_model(tmp_path / "m.onnx")
    model = onnx.load(str(path))
    damage(model.graph)
    onnx.save(model, str(path))
    with pytest.raises(ModelError, match=message):
        detect(path)


def test_notes_in_another_encoding_are_no_damage(tmp_path):
    path = write_one_box_model(tmp_path / "m.onnx")
    model = onnx.load(str(path))
    model.graph.node[0].doc_string = "C:/Users/Andre"
    path.write_bytes(model.SerializeToString().replace(b"Andre", "André".encode("cp1252")))
    detect(path)


def test_a_network_of_custom_layers(tmp_path):
    path, (content, inputs) = tmp_path / "m.onnx", custom_layers()
    path.write_bytes(content)

    def run():
        with Network(path, backend="cpu") as network:
            network(inputs)

    survives(path, run)


@pytest.mark.parametrize("suffix", [".caffemodel", ".prototxt"])
def test_a_caffe_pair(tmp_path, suffix):
    layers = [
        layer("Convolution", "convolution_param { num_output: 4 kernel_size: 1 }", tops="sums"),
        layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", "sums", "pooled mask"),
        layer("Upsample", "", "pooled mask", "bboxes"),
        layer("Convolution", "convolution_param { num_output: 1 kernel_size: 1 }", tops="coverage"),
    ]
    weights, _ = write_pair(tmp_path, source(1, 3, 8, 8) + "".join(layers))
    survives(weights.with_suffix(suffix), lambda: detect(weights))


def test_a_model_whose_input_alone_was_enlarged_gives_no_misplaced_boxes(tmp_path):
    path = write_one_box_model(tmp_path / "m.onnx")
    model = onnx.load(str(path))
    for node in [node for node in model.graph.node if node.op_type == "Add"]:  # these would fix the grid's size
        node.op_type = "Identity"
        del node.input[1]
    for size in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        size.dim_value *= 2
    onnx.save(model, str(path))
    with pytest.raises(ModelError, match="export it again"), Detector(path, backend="cpu") as detector:
        detector(JPEG)


@pytest.mark.parametrize("scrap", [bytes(2000), b"\xff\xe1\x07\xd2Exif\0\0" + bytes(1994)], ids=["zeros", "exif"])
def test_scraps_in_a_header_are_passed_over(scrap):
    assert Photo(JPEG[:20] + scrap * 2000 + JPEG[20:]).decode().width == 64


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_jpeg_of_endless_scans_is_refused(mode):
    data = saved(Image.new(mode, (64, 64)), "JPEG", progressive=True)
    last_scan, end = data[data.rindex(b"\xff\xda") : -2], data[-2:]
    with pytest.raises(TooLargeError, match="256 scans"):
        Photo(data[:-2] + last_scan * 300 + end).decode()
