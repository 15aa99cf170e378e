"""Real models and photos over HTTP, with default settings."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests import truth
from tests.server import serve


def post(server, path):
    return server.http.post("/v1/detect", content=path.read_bytes()).raise_for_status().json()


def count(server, photos, label):
    def one(path):
        boxes = [d["box"] for d in post(server, path)["detections"] if d["label"].lower() == label]
        return truth.count(boxes, photos[path])

    with ThreadPoolExecutor(4) as clients:
        return sum(clients.map(one, photos))


def numbers(result):
    return np.array([[*d["box"], 100 * d["confidence"]] for d in result["detections"]]).reshape(-1, 5)


def test_lpdnet_finds_plates_for_sixteen_clients_and_stops_cleanly(backend, data, lpdnet):
    plates, rounds = truth.plates(data), 50 if backend == "tensorrt" else 2
    with serve("--model", lpdnet, "--backend", backend) as server:
        found, extra = count(server, plates, "lpd")
        print(f"LPDNet on {backend}: {found} found, {extra} extra")
        assert found >= 85 and extra <= 8

        lone = {}
        for path in plates:
            if len(lone) < 16 and (result := post(server, path))["detections"]:
                lone[path] = result
        assert len({json.dumps(result) for result in lone.values()}) == 16
        with ThreadPoolExecutor(16) as clients:
            replies = list(clients.map(lambda path: [post(server, path) for _ in range(rounds)], lone))
        for (path, expected), results in zip(lone.items(), replies):
            for result in results:
                assert (result["width"], result["height"]) == (expected["width"], expected["height"]), path
                np.testing.assert_allclose(numbers(result), numbers(expected), atol=0.02, err_msg=str(path))

        assert server.stop() == 0
        assert server.log.endswith("gridsight: stopped\n") and "context stack" not in server.log


def test_peoplenet_finds_people(backend, data, peoplenet):
    with serve("--model", peoplenet, "--backend", backend) as server:
        found, extra = count(server, truth.people(data), "person")
    print(f"PeopleNet on {backend}: {found} found, {extra} extra")
    assert found >= 50 and extra <= 30
