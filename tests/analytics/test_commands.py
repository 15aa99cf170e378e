import json
import subprocess

import cv2
import numpy as np
import pytest

from gridsight import open_video
from gridsight.cli.analytics import given_analytics
from gridsight.core.errors import SettingsError
from tests.analytics.scenes import MIDDLE_ZONE
from tests.analytics.test_redaction import STRIPES, contrast
from tests.server import GRIDSIGHT, serve, wait_until
from tests.stubs import write_one_box_model

LINE = "middle:0.5,1,0.5,0"


def write_settings(folder, model, camera):
    path = folder / "settings.yaml"
    path.write_text(json.dumps({"models": [model], "cameras": [{"id": "door", **camera}]}, default=str))
    return path


def test_detect_tracks_counts_gates_and_draws_as_a_camera_would(tmp_path, wide_model, red_options, walk):
    camera = {"source": walk, "zones": [MIDDLE_ZONE], "redact": ["red"]}
    settings = write_settings(tmp_path, {"model": wide_model, **red_options}, camera)
    options = ["--config", settings, "--camera", "door", "--motion-gate", "--line", LINE]
    outputs = ["--events", tmp_path / "events.jsonl", "--annotate", tmp_path / "out.mp4"]
    done = subprocess.run([*GRIDSIGHT, "detect", walk, *options, *outputs], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [each["frame"] for each in results if not each["carried"]] == [0, 12, 16, 20, 24, 28]
    assert results[-1]["lines"] == {"middle": {"in": {"red": 1}, "out": {}}}
    assert {each["detections"][0].get("track_id") for each in results[4:]} == {1}
    events = [json.loads(line)["kind"] for line in (tmp_path / "events.jsonl").read_text().splitlines()]
    assert events == ["track_began", "zone_entered", "line_crossed", "zone_left", "track_ended"]
    with open_video(tmp_path / "out.mp4", decoder="software") as video:
        picture = next(video).to_bgr()
    assert picture[400, 318:322].max() > 150, "the line is drawn"
    assert picture[224, 160, 2] < 150, "the square is smeared"


def test_serve_shows_counts_and_redacts_uploads_and_cameras(tmp_path, walk):
    model = {"model": write_one_box_model(tmp_path / "first.onnx"), "labels": ["face"], "backend": "cpu"}
    everywhere = {"name": "all", "points": [[0, 0], [1, 0], [1, 1], [0, 1]]}
    settings = write_settings(tmp_path, model, {"source": walk, "loop": True, "max_fps": 5, "zones": [everywhere]})
    second = write_one_box_model(tmp_path / "second.onnx")
    with serve("--config", settings, "--redact", "face", "--tiles", "--cascade", second, "--line", LINE) as server:
        wait_until(lambda: server.metric('gridsight_camera_zone_occupancy{camera="door",label="face",zone="all"}'))
        assert 'zone_left_total{camera="door",label="face",zone="all"} 0.0' in server.http.get("/metrics").text
        assert server.http.get("/v1/streams/door").json()["lines"] == {"middle": {"in": {}, "out": {}}}
        photo = cv2.imencode(".png", STRIPES)[1].tobytes()
        found = server.http.post("/v1/detect", content=photo).json()["detections"]
        assert [each.get("parent") for each in found] == [None, 0]
        assert server.http.get("/v1/models").json()["models"][0]["cascade"]["name"] == "second"
        drawn = server.http.post("/v1/detect?annotate=true&threshold=1", content=photo).content
        assert contrast(cv2.imdecode(np.frombuffer(drawn, np.uint8), cv2.IMREAD_COLOR)) < 40
        assert server.stop() == 0


@pytest.mark.parametrize(("text", "cause"), [("0,0,1,1", "a name"), ("a:0,0,1", "pairs"), ("a:0,0,x,1", "number")])
def test_a_malformed_line_is_refused(text, cause):
    with pytest.raises(SettingsError, match=cause):
        given_analytics(False, False, None, [text])
