from tests.service.conftest import photo

CORNERS = {"x_min": 100, "y_min": 100, "x_max": 200, "y_max": 400}


def ask(server, path, image, **fields):
    """As Frigate does: an empty key, and a file without a content type."""
    return server.http.post(f"/v1/vision/{path}", data={"api_key": "", **fields}, files={"image": ("image", image, "")})


def test_the_reply_is_deepstacks(server):
    reply = ask(server, "detection", photo(suffix=".jpg")).json()
    assert reply == {"success": True, "predictions": [{"label": "person", "confidence": 0.9, **CORNERS}]}
    assert isinstance(reply["predictions"][0]["x_min"], int)


def test_labels_that_would_stop_frigate_are_left_out(server):
    def labels(**fields):
        return [p["label"] for p in ask(server, "custom/mixed", photo(), **fields).json()["predictions"]]

    assert labels() == ["car", "person"]
    assert labels(min_confidence="0.7") == ["car"]


def test_only_the_best_twenty_are_given(server):
    tiles = [(index % 10, index // 10, 255 - 4 * index) for index in range(30)]
    scores = [p["confidence"] for p in ask(server, "custom/red", photo(tiles)).json()["predictions"]]
    assert scores == [round(redness / 255, 4) for _, _, redness in tiles[:20]]


def test_errors_are_json_in_deepstacks_form(server):
    reply = ask(server, "detection", b"hello")
    assert (reply.status_code, reply.json()["success"], reply.json()["predictions"]) == (400, False, [])
    assert "not a JPEG" in reply.json()["error"]
