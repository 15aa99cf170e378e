"""No output holds a secret, no id is a path, and users' markup stays text."""

import base64
import re
import socket
from contextlib import ExitStack, suppress
from urllib.parse import quote

import psutil
import pytest

from gridsight.core.errors import SettingsError
from gridsight.settings.loader import load_settings
from tests.events.parts import event_status, serve_events, webhook, zone
from tests.programs import attempt
from tests.server import GRIDSIGHT, wait_until
from tests.trials.bombs import JPEG
from tests.trials.readers import READERS
from tests.video.mocks import mock, reply

SECRET, MARKUP = "hunter2", "<script>\"'</script>"
LOGIN = f"admin:{SECRET}"


def assert_hidden(*outputs):
    forms = f"{SECRET}|{base64.b64encode(LOGIN.encode()).decode().rstrip('=')}"
    assert not re.findall(f".{{0,80}}(?:{forms})", "\n".join(outputs))


def _echo(status, protocol, *headers):
    """Like some cameras, it repeats what it was sent."""

    def answer(head, write):
        lines = head.splitlines()
        sequence = [line for line in lines if line.startswith("CSeq")]
        more = [header.format(url=lines[0].split()[1]) for header in headers]
        reply(f"{status} {' '.join(lines)}", *sequence, *more, body=head, protocol=protocol)(head, write)

    return answer


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A service with a secret in every place that takes one, and peers that fail in every way."""
    folder = tmp_path_factory.mktemp("secrets")
    with ExitStack() as parts:
        deaf, mute = (parts.enter_context(socket.socket()) for _ in range(2))
        deaf.bind(("127.0.0.1", 0))
        mute.bind(("127.0.0.1", 0))
        mute.listen()
        refusing, silent = (f"{LOGIN}@127.0.0.1:{each.getsockname()[1]}" for each in (deaf, mute))
        answers = [(401, 'WWW-Authenticate: Basic realm="a"'), (302, "Location: {url}"), (500,), (200,), ("x",)]
        sources = [f"{scheme}://{refusing}/a?token={SECRET}" for scheme in ("rtsp", "http")]
        for scheme in ("rtsp", "http"):
            for status, *headers in answers:
                camera = parts.enter_context(mock(_echo(status, f"{scheme.upper()}/1.0", *headers)))
                sources.append(f"{scheme}://{LOGIN}@127.0.0.1:{camera.port}/a?token={SECRET}")
        hook = parts.enter_context(webhook(500))
        receivers = [
            {"name": "hook", "url": f"http://{LOGIN}@{hook.url[7:]}/{SECRET}", "headers": {"X-Key": SECRET}},
            {"name": "tls", "url": f"https://{hook.url[7:]}/{SECRET}"},
            {"name": "broker", "url": f"mqtt://{refusing}"},
        ]
        cameras = [
            {"id": "door", "zones": [zone(MARKUP)], "outputs": {"publish": sources[2]}},
            {"id": "yard", "max_fps": 2, "outputs": {"publish": f"rtsp://{silent}/a?key={SECRET}"}},
            *({"id": f"file{number}", "source": source, "loop": False} for number, source in enumerate(sources)),
        ]
        env = {"GRIDSIGHT_API_KEY": SECRET, "GRIDSIGHT_ACCESS_LOG": "1", "GRIDSIGHT_STATE_DIR": str(folder / "state")}
        server = parts.enter_context(serve_events(folder, {"receivers": receivers}, cameras, [MARKUP], env=env))
        server.http.headers["Authorization"] = f"Bearer {SECRET}"
        server.folder, server.sources = folder, sources
        yield server


@pytest.mark.once
def test_no_output_of_the_service_holds_a_secret(site):
    def all_failed():
        cameras = {camera["id"]: camera for camera in site.http.get("/v1/streams").json()["streams"]}
        states = [cameras.pop("door")["outputs"]["publish"], *event_status(site)["receivers"]]
        return all(state["error"] for state in [*states, *(cameras[id] for id in cameras.keys() - {"yard"})])

    replies = [site.http.post("/v1/streams", json={"id": n, "source": url}) for n, url in enumerate(site.sources)]
    assert {each.status_code for each in replies} == {201}
    wait_until(all_failed, 60, lambda: site.http.get("/v1/streams").text)
    url = site.sources[0]
    for wrong in ({"id": 0}, {"id": url}, {"max_fps": url}, {"source": [url]}, {url: 1}, {"outputs": {"publish": url}}):
        replies.append(site.http.post("/v1/streams", json={"id": "new", "source": url, **wrong}))
        assert replies[-1].is_client_error
    replies.append(site.http.post("/v1/streams", content=f'{{"source": "{url}"'))
    replies.append(site.http.post("/v1/session"))
    for route in ("/v1/detect", "/v1/vision/detection"):
        replies.append(site.http.post(route, data={"api_key": SECRET}, files={"image": JPEG}))
        replies.append(site.http.post(route, data={"api_key": SECRET}))
    for path, operations in site.http.get("/openapi.json").json()["paths"].items():
        if "get" in operations and not path.endswith(("/detections", ".mjpg")):
            replies += [site.http.get(path.format(id=id, name="red")) for id in ("door", "file2", "7")]

    def command_lines():
        with suppress(psutil.Error):
            return [" ".join(child.cmdline()) for child in psutil.Process(site.process.pid).children(recursive=True)]
        return []

    files = [path for path in (site.folder / "state").rglob("*") if path.is_file()]
    holding = [path for path in files if SECRET.encode() in path.read_bytes()]
    assert holding and all(path.name.startswith("cameras.json") for path in holding)
    assert {path.stat().st_mode & 0o777 for path in holding} == {0o600}
    assert_hidden(site.log, *wait_until(command_lines), *(f"{each.headers.raw} {each.text}" for each in replies))


@pytest.mark.once
@pytest.mark.parametrize("command", [["inspect", "--config"], ["inspect", "--model-config"], ["inspect"]], ids=" ".join)
def test_inspect_shows_no_secret(site, command):
    result = attempt(*GRIDSIGHT, *command, site.folder / "settings.yaml")
    assert "red.onnx" in result.stdout or "gridsight: error" in result.stderr
    assert_hidden(result.stdout, result.stderr)


@pytest.mark.once
def test_no_id_is_a_path_and_markup_stays_data(site):
    for id in ("../cameras.json", "../../settings.yaml", "/etc/passwd", "door/../door", "door\0", MARKUP):
        part = quote(id, safe="").replace(".", "%2E")
        paths = [f"/v1/streams/{part}", f"/v1/events/{part}/snapshot.jpg", f"/v2/models/{part}", f"/web/{part}"]
        replies = [*map(site.http.get, paths), site.http.delete(paths[0])]
        replies += [site.http.post(f"/v1/vision/custom/{part}", files={"image": (id, JPEG)})]
        replies += [site.http.post("/v1/detect", params={"model": id}, content=JPEG)]
        assert {each.status_code for each in replies} == {404}
        replies += [site.http.post("/v1/streams", json={"id": id, "source": site.sources[0]})]
        assert replies[-1].status_code == 400
        for each in replies:
            assert each.headers["content-type"].endswith("json") and each.headers["x-content-type-options"] == "nosniff"
    assert wait_until(lambda: site.http.get("/v1/events", params={"zone": MARKUP, "label": MARKUP}).json()["events"])
    assert 'zone="<script>\\"\'</script>"' in site.http.get("/metrics").text
    assert "<script>" not in site.http.get("/docs").text + site.http.get("/").text


@pytest.mark.parametrize(
    "text",
    [
        *(f"api_key: {start}{SECRET}" for start in ("*", "!", "!!", "!a!", "@", "'", "[", "!!int ", "{")),
        f"api_key: a: {SECRET}",
        f"{{api_key:{SECRET}}}",
        f"{{api_key={SECRET}}}",
        f"cameras: [{{id: a, source:rtsp://{LOGIN}@camera/a}}]",
        f"cameras: [{{id: a, source: rtsp://admin:a,{SECRET}@camera/a}}]",
        f"cameras: [rtsp://{LOGIN}@camera/a]",
        *(f"cameras: [{{id: a, source: '{start}{LOGIN}@camera/a'}}]" for start in ("rtsp;//", "//", "rtsp://a/")),
        f"events: {{receivers: [{{name: a, url:mqtt://{LOGIN}@broker}}]}}",
        f"""events: '{{"receivers": [{{"url": "mqtt://{LOGIN}@broker"'""",
    ],
)
def test_a_slip_in_the_settings_shows_no_secret(tmp_path, text):
    (tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(SettingsError) as refusal:
        load_settings(tmp_path / "settings.yaml")
    assert_hidden(str(refusal.value))


@pytest.mark.parametrize(
    ("name", "line"), [("nvinfer-ini", "tlt-model-key {}"), ("nvinfer-yaml", "tlt-model-key: '{}")]
)
def test_a_slip_in_a_config_shows_no_models_key(tmp_path, name, line):
    read, (whole,) = READERS[name]
    with pytest.raises(SettingsError, match=r"line \d") as refusal:
        read(whole + line.format(SECRET).encode(), tmp_path)
    assert_hidden(str(refusal.value))
