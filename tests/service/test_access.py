import http.client
import re
import time
from contextlib import closing

import fastapi.routing
import httpx
import pytest
from starlette.exceptions import HTTPException

from gridsight.core.files import state_dir
from gridsight.service.access import SESSION_SECONDS, Access
from gridsight.service.app import make_app
from gridsight.settings.service import ServiceSettings
from tests.server import serve
from tests.service.conftest import detail, photo

PHOTO = photo()
KEY = {"Authorization": "Bearer open-sesame"}


@pytest.fixture(scope="module")
def locked(box_model):
    env = {"GRIDSIGHT_API_KEY": "open-sesame", "GRIDSIGHT_EDIT_CAMERAS": "false"}
    with serve("--model", box_model, "--backend", "cpu", env=env) as server:
        yield server
        assert "open-sesame" not in server.log


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_loopback_refuses_foreign_sites(server, headers, status):
    assert server.http.post("/v1/detect", content=photo(), headers=headers).status_code == status


def test_everything_but_probes_and_docs_needs_the_key(locked):
    for path in ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/docs"):
        assert locked.http.get(path).status_code == 200
    for path in ("/v1/models", "/metrics", "/v2", "/v2/models/box"):
        assert locked.http.get(path).status_code == 401
        assert locked.http.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert locked.http.get(path, headers=KEY).status_code == 200
    assert "Bearer" in detail(locked.http.post("/v1/detect", content=photo()), 401)
    assert locked.http.post("/v1/detect", content=photo(), headers=KEY).status_code == 200


def test_no_route_answers_without_the_key(locked):
    """Routes come from the app, so that those that /docs leaves out count too."""
    # Newer releases of FastAPI nest their routers.
    routes = list(getattr(fastapi.routing, "iter_route_contexts", iter)(make_app(None).routes))
    answered = {
        path
        for path in {route.path for route in routes}
        for method in ("GET", "HEAD", "POST", "PUT", "DELETE")
        if locked.http.request(method, re.sub("{.*?}", "box", path), files={"image": PHOTO}).status_code
        not in (401, 405)
    }
    page = {path for path in answered if re.fullmatch(r"/|/web/[a-z]+\.(js|css|svg)", path)}
    assert answered - page == {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/docs", "/openapi.json"}
    assert "/v2/models/{name}/versions/{version}/infer" in {route.path for route in routes}


@pytest.mark.parametrize("start", ["/v1/vision/..", "/v1/vision/%2e%2e", "/web/..", "/healthz/..", "/", "/docs/..%2f"])
def test_no_path_leads_from_an_open_route_to_another_or_to_a_file(locked, start):
    for end in ("/models", "/v1/models", "/../v1/models", "/__init__.py", "/../../pyproject.toml"):
        with closing(http.client.HTTPConnection("127.0.0.1", locked.port)) as connection:
            connection.request("GET", start + end)  # httpx would resolve the dots
            assert connection.getresponse().status in (401, 404)


def test_cameras_can_be_closed_to_edits(locked):
    for method, path in [("POST", ""), ("DELETE", "/door"), ("PUT", "/door/regions")]:
        assert "edit_cameras" in detail(locked.http.request(method, f"/v1/streams{path}", json={}, headers=KEY), 403)
    assert locked.http.get("/v1/streams", headers=KEY).json() == {"streams": []}


@pytest.mark.parametrize("path", ["/v1/vision/detection", "/v1/vision/custom/box"])
@pytest.mark.parametrize(
    ("field", "headers", "status"), [("open-sesame", {}, 200), ("", KEY, 200), ("", {}, 401), ("é", {}, 401)]
)
def test_deepstack_takes_the_key_in_its_form(locked, path, field, headers, status):
    reply = locked.http.post(path, data={"api_key": field}, files={"image": photo()}, headers=headers)
    assert (reply.status_code, reply.json()["success"]) == (status, status == 200)


def test_the_page_swaps_the_key_for_a_cookie(locked):
    with httpx.Client(base_url=locked.url, trust_env=False) as browser:
        assert browser.post("/v1/session").status_code == 401
        cookie = browser.post("/v1/session", headers=KEY).headers["set-cookie"]
        assert "HttpOnly" in cookie and "SameSite=strict" in cookie and "open-sesame" not in cookie
        assert browser.get("/v1/models").status_code == 200
        assert browser.get("/v1/models", headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
        assert browser.post("/v1/session").status_code == 401
        browser.delete("/v1/session")
        assert browser.get("/v1/models").status_code == 401


def test_a_cookie_cannot_be_prolonged_and_expires(monkeypatch):
    access = Access(ServiceSettings(api_key="one"), "127.0.0.1")
    value = access.new_session()

    def admits(value):
        return access.admits({b"cookie": f"a=b; {access.cookie_name}={value}".encode()})

    assert admits(value) and not admits(f"9{value}") and not admits("é")
    assert not admits(Access(ServiceSettings(api_key="two"), "127.0.0.1").new_session())
    later = time.time() + SESSION_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert not admits(value)
    from_the_future = access.new_session()
    monkeypatch.undo()
    assert not admits(from_the_future)


@pytest.mark.parametrize("damage", [b"", bytes(44)])
def test_a_blank_key_is_made_anew(damage):
    (state_dir() / "api-key").write_bytes(damage)
    access = Access(ServiceSettings(), "0.0.0.0")
    assert not access.is_key(damage) and access.is_key((state_dir() / "api-key").read_bytes().strip())


def test_another_address_gets_a_key_that_is_shown_and_kept(box_model):
    with serve("--model", box_model, "--backend", "cpu", "--host", "0.0.0.0") as server:
        file = state_dir() / "api-key"
        key = file.read_text().strip()
        assert len(key) > 40 and key in server.log and file.stat().st_mode & 0o777 == 0o600
        assert server.http.get("/v1/models").status_code == 401
        assert server.http.get("/v1/models", headers={"Authorization": f"Bearer {key}", "Host": "jetson"}).is_success
    again = Access(ServiceSettings(), "0.0.0.0")
    assert again.is_key(key.encode()) and not again.is_key(b"")


@pytest.mark.parametrize(
    ("settings", "address", "is_open"),
    [
        ({}, "::1", True),
        ({}, "::", False),
        ({"auth": "none"}, "0.0.0.0", True),
        ({"auth": "key"}, "127.0.0.1", False),
        ({"allowed_hosts": ["cam.example"]}, "127.0.0.1", False),
    ],
)
def test_where_a_key_is_needed(settings, address, is_open):
    assert Access(ServiceSettings.parse(settings), address).admits({}) == is_open


def test_allowed_hosts_let_a_proxy_through():
    access = Access(ServiceSettings(allowed_hosts=["Cam.example"]), "127.0.0.1")
    access.check_site({b"host": b"cam.example:443"})
    access.check_site({b"host": b"127.0.0.1:8000", b"origin": b"https://cam.example"})
    with pytest.raises(HTTPException):
        access.check_site({b"host": b"cam.example", b"origin": b"https://cam.example:9000"})
