import gzip
import re
import socket
import struct
import zlib

import cv2
import numpy as np
import pytest

from tests.service.conftest import BOX, detail, photo

RESULT = {
    "width": 640,
    "height": 480,
    "detections": [{"label": "person", "class_id": 0, "confidence": 0.9, "box": BOX}],
}
JPEG = photo(suffix=".jpg")
# What Java's HttpClient and `curl --http2` add.
H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}


@pytest.mark.parametrize(
    "request_",
    [
        {"content": JPEG},
        {"content": photo(), "headers": {"Content-Type": "image/jpeg"}},
        {"content": JPEG, "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
        {"content": JPEG, "headers": {"Content-Type": "multipart/form-data"}},
        {"content": iter([JPEG[:100], JPEG[100:]])},
        {"content": gzip.compress(JPEG), "headers": {"Content-Encoding": "gzip"}},
        {"content": JPEG, "headers": H2C},
        {"content": iter([JPEG[:100], JPEG[100:]]), "headers": H2C},
        {"files": {"anything": ("é.jpg", JPEG)}},
        {"files": {"image": (None, JPEG)}},
        {"files": {"file": photo(suffix=".bmp") + bytes(2 << 20)}},
    ],
)
def test_a_photo_is_taken_however_it_is_sent(server, request_):
    assert server.http.post("/v1/detect", **request_).json() == RESULT


def test_model_and_threshold_are_chosen_per_request(server):
    def boxes(**request):
        return [d["box"] for d in server.http.post("/v1/detect", **request).json()["detections"]]

    image = photo([(1, 1, 128), (4, 2, 255)])
    assert boxes(content=image, params={"model": "red"}) == [[256, 128, 320, 192], [64, 64, 128, 128]]
    assert boxes(content=image, params={"model": "red", "threshold": 0.7}) == [[256, 128, 320, 192]]
    assert boxes(files={"image": image}, data={"model": "red", "threshold": "0.7"}) == [[256, 128, 320, 192]]


def test_annotate_gives_a_jpeg_with_the_box(server):
    reply = server.http.post("/v1/detect?annotate=true", content=JPEG)
    picture = cv2.imdecode(np.frombuffer(reply.content, np.uint8), cv2.IMREAD_GRAYSCALE)
    assert (reply.headers["content-type"], picture.shape) == ("image/jpeg", (480, 640))
    assert picture[250, 99:102].max() > 80 > picture[250, 150]


def png_header(width, height):
    head = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return photo()[:12] + head + struct.pack(">I", zlib.crc32(head)) + photo()[33:]


FORM = {"Content-Type": "multipart/form-data; boundary=edge"}
GZIP = {"Content-Encoding": "gzip"}


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        ({"content": b""}, 400, "empty"),
        ({"content": b"hello"}, 400, "not a JPEG"),
        ({"content": photo()[:200]}, 400, "truncated"),
        ({"content": png_header(12000, 11000)}, 413, "128 megapixels"),
        ({"content": JPEG, "params": {"model": "nope"}}, 404, "box, red, mixed"),
        ({"content": JPEG, "params": {"threshold": "nan"}}, 400, "threshold"),
        ({"content": JPEG, "params": {"threshold": "50"}}, 400, "threshold"),
        ({"content": JPEG, "params": {"treshold": "0.5"}}, 400, "treshold"),
        ({"content": JPEG, "params": {"annotate": "maybe"}}, 400, "annotate"),
        ({"files": {"a": JPEG, "b": JPEG}}, 400, "one file, not 2"),
        ({"files": {"threshold": (None, b"0.5")}}, 400, "one file, not 0"),
        ({"content": b"--edge\r\nContent-Disposition: form-data; name=image\r\n\r\nab", "headers": FORM}, 400, "form"),
        ({"content": JPEG, "headers": {"Content-Encoding": "br"}}, 415, "br"),
        ({"content": JPEG, "headers": GZIP}, 400, "not valid gzip"),
        ({"content": gzip.compress(JPEG)[:-12], "headers": GZIP}, 400, "truncated"),
    ],
)
def test_a_bad_request_is_told_its_cause(server, request_, status, cause):
    assert cause in detail(server.http.post("/v1/detect", **request_), status)
    assert server.metric("gridsight_queued_bytes") == 0


def test_routing_errors_are_problem_documents(server):
    assert "/docs" in detail(server.http.get("/nowhere"), 404)
    assert "GET /v1/detect" in detail(server.http.get("/v1/detect"), 405)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"hello\r\n\r\n", b"400"),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", b"400"),
        (b"GET / HTTP/1.1\r\nA: " + b"a" * 65520, b"431"),
    ],
    ids=["garbled", "tunnel", "long"],
)
def test_a_broken_request_head_gets_a_problem_document(server, sent, status):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(sent)
        reply = connection.recv(4096)
    assert reply.split()[1] == status and b"application/problem+json" in reply


def test_models_show_what_is_in_force(server):
    box, _, mixed = server.http.get("/v1/models").json()["models"]
    assert (box["name"], box["labels"], box["backend"], box["precision"]) == ("box", ["person"], "cpu", "fp32")
    assert mixed["settings"]["classes"]["Car"]["clustering"] == "nms"


def test_metrics_count_requests_without_keeping_clients_text(server):
    series = ['gridsight_requests_total{route="detect",status="200"}', 'gridsight_batch_size_sum{model="box"}']
    before = [server.metric(name) for name in series]
    server.http.post("/v1/detect", content=JPEG)
    server.http.get("/made-up")
    server.http.get("/v2/models/made-up")
    assert [server.metric(name) for name in series] == [count + 1 for count in before]
    assert server.metric('gridsight_requests_total{route="model_metadata",status="404"}') >= 1
    assert "made-up" not in server.http.get("/metrics").text


def test_docs_describe_every_route_and_fetch_nothing(server):
    paths, page = server.http.get("/openapi.json").json()["paths"], server.http.get("/docs").text
    detect = paths["/v1/detect"]["post"]
    assert [parameter["name"] for parameter in detect["parameters"]] == ["model", "threshold", "annotate"]
    schema = detect["responses"]["200"]["content"]["application/json"]["schema"]["properties"]
    assert list(schema) == list(RESULT)
    assert list(schema["detections"]["items"]["properties"]) == [*RESULT["detections"][0], "parent", "track_id"]
    assert all(path in page for path in paths)
    assert not re.search("<script|https?://", page)
