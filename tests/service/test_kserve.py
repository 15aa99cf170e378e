import json

import numpy as np
import pytest

from gridsight import Detector, Frame
from gridsight.core.job import Job
from tests.stubs import TAO_NAMES

INPUT, COVERAGE, BOXES = TAO_NAMES


@pytest.fixture(scope="module")
def triton():
    return pytest.importorskip("tritonclient.http")


@pytest.fixture
def client(triton, server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def inputs(triton, levels, binary=True, name=INPUT):
    """The red model's coverage is the level of each picture."""
    batch = np.zeros((len(levels), 3, 480, 640), np.float32)
    batch[:, 0] = np.reshape(levels, (-1, 1, 1))
    return [triton.InferInput(name, list(batch.shape), "FP32").set_data_from_numpy(batch, binary_data=binary)]


def test_metadata_is_what_taos_client_insists_on(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("red", "1")
    assert not client.is_model_ready("nope") and not client.is_model_ready("red", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata, config = client.get_model_metadata("red"), client.get_model_config("red", "1")
    assert metadata["inputs"] == [{"name": INPUT, "datatype": "FP32", "shape": [-1, 3, 480, 640]}]
    assert [(output["name"], output["shape"]) for output in metadata["outputs"]] == [
        (COVERAGE, [-1, 1, 30, 40]),
        (BOXES, [-1, 4, 30, 40]),
    ]
    assert config["input"] == [
        {"name": INPUT, "data_type": "TYPE_FP32", "dims": [3, 480, 640], "format": "FORMAT_NCHW"}
    ]
    assert (config["max_batch_size"], len(config["output"])) == (18, 2)


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_binary_batches(triton, client, compression):
    levels = [0.25, 0.5, 0.75]
    options = {"request_compression_algorithm": compression, "response_compression_algorithm": compression}
    result = client.infer("red", inputs(triton, levels), request_id="7", **options)
    assert result.get_response()["id"] == "7"
    assert np.allclose(result.as_numpy(COVERAGE), np.reshape(levels, (3, 1, 1, 1)))
    assert result.as_numpy(BOXES).shape == (3, 4, 30, 40)


def test_json_and_binary_mix_under_the_older_names(triton, client):
    wanted = [triton.InferRequestedOutput(BOXES[:-2]), triton.InferRequestedOutput(COVERAGE[:-2], binary_data=False)]
    result = client.infer("red", inputs(triton, [0.5], binary=False, name="input_1"), "1", wanted)
    assert result.get_output(COVERAGE[:-2])["data"] == [0.5] * 1200
    assert np.allclose(result.as_numpy(BOXES[:-2])[0, :, 0, 0] * 35, [0.5, 0.5, 63.5, 63.5])


def test_the_limit_applies_to_the_decompressed_body(triton, client):
    with pytest.raises(triton.InferenceServerException, match="64 MiB"):
        client.infer("red", inputs(triton, [0] * 19), request_compression_algorithm="deflate")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": "other"}, "unexpected tensor 'other'"),
        ({"shape": []}, "[-1, 3, 480, 640]"),
        ({"shape": [0, 3, 480, 640]}, "[-1, 3, 480, 640]"),
        ({"datatype": "UINT8"}, "FP32"),
        ({"data": [1, 2]}, "921600"),
        ({"data": [[1], [2, 3]]}, "numbers"),
        ({"parameters": {"binary_data_size": 4}}, "3686400 bytes"),
        ({"parameters": {"shared_memory_region": "a"}}, "not supported"),
    ],
)
def test_a_wrong_input_is_explained(server, change, cause):
    tensor = {"name": INPUT, "shape": [1, 3, 480, 640], "datatype": "FP32", **change}
    reply = server.http.post("/v2/models/red/infer", content=json.dumps({"inputs": [tensor]}))
    assert reply.status_code == 400 and cause in reply.json()["error"]


@pytest.mark.parametrize(("body", "length"), [(b"{", "1"), (b"[]", "2"), (b"{}", "3"), (b"{}", "-1"), (b"", "0")])
def test_a_malformed_request_is_refused(server, body, length):
    reply = server.http.post("/v2/models/red/infer", content=body, headers={"Inference-Header-Content-Length": length})
    assert reply.status_code == 400 and list(reply.json()) == ["error"]


def test_raw_tensors_get_their_turn_while_batches_keep_every_lane_busy(box_model):
    job, tensor = Job(Frame.from_array(np.zeros((8, 8, 3), np.uint8))), np.zeros((1, 3, 480, 640), np.float32)
    with Detector(box_model, backend="cpu") as detector:
        futures = [detector.batcher.submit(job) for _ in range(300)]
        for _ in range(5):
            detector.batcher.infer(tensor)
        assert sum(future.cancel() for future in futures) > 200
