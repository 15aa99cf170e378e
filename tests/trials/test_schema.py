"""Schemathesis makes right and wrong requests from the OpenAPI document, and checks each reply against it."""

import json
import socket
from contextlib import suppress

import pytest
import requests
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.events.parts import serve_events
from tests.server import wait_until
from tests.trials.bombs import JPEG

pytestmark = pytest.mark.once

KEY = {"Authorization": "Bearer open-sesame"}
# So that some requests get past the checks of their names and pictures.
REAL = {"id": "door", "name": "red", "model": "red"}


class _Pinned(requests.adapters.HTTPAdapter):
    """The last stop of each request. A generated camera gets `source`, so that no generated address is contacted."""

    def __init__(self, source):
        super().__init__()
        self._source = source

    def send(self, request, **options):
        if request.body and request.path_url.startswith("/v1/streams"):
            request.body = self._pinned(request.body).encode()
            request.prepare_content_length(request.body)
        reply = super().send(request, **options)
        if reply.headers.get("Content-Type", "").startswith(("text/event-stream", "multipart/")):  # they never end
            reply.close()
            reply._content = b""
        return reply

    def _pinned(self, body):
        with suppress(ValueError):
            values = json.loads(body)
            if isinstance(values, dict) and isinstance(values.get("source"), str):
                values["source"] = self._source
            return json.dumps(values)
        return "no JSON"


@pytest.mark.parametrize("examples", [5, pytest.param(200, marks=pytest.mark.soak)])
def test_every_reply_is_a_documented_one(tmp_path, examples):
    schemathesis = pytest.importorskip("schemathesis", reason="needs Python 3.10")
    from schemathesis.specs.openapi import checks

    conformance = [checks.status_code_conformance, checks.content_type_conformance, checks.response_schema_conformance]
    statuses, env = set(), {"GRIDSIGHT_API_KEY": "open-sesame"}
    with serve_events(tmp_path, {}, env=env) as server, socket.socket() as deaf, requests.Session() as session:
        deaf.bind(("127.0.0.1", 0))
        source = f"rtsp://127.0.0.1:{deaf.getsockname()[1]}/a"
        session.trust_env = False
        session.mount("http://", _Pinned(source))
        server.http.headers.update(KEY)
        wait_until(lambda: server.http.get("/v1/events").json()["events"])
        schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
        operations = [result.ok() for result in schema.get_all_operations()]
        for operation in sorted(operations, key=lambda operation: operation.method.upper() == "DELETE"):
            cases = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

            @seed(0)
            @settings(max_examples=examples, deadline=None, database=None, suppress_health_check=list(HealthCheck))
            @given(st.one_of(cases), st.booleans())
            def conforms(case, real):
                if real:
                    _make_real(case)
                reply = case.call(base_url=server.url, session=session, headers=KEY)
                assert reply.status_code != 500, server.log
                statuses.add(reply.status_code)
                if reply.content or reply.status_code != 200:
                    case.validate_response(reply, checks=conformance)

            conforms()
        sources = {camera["source"] for camera in server.http.get("/v1/streams").json()["streams"]}
        assert sources <= {source, str(tmp_path / "visit.mp4")}
        assert "Traceback" not in server.log and {200, 400, 404} <= statuses


def _make_real(case):
    for parameters in (case.path_parameters, case.query):
        parameters.update({name: REAL[name] for name in REAL.keys() & parameters.keys()})
    if case.media_type == "multipart/form-data" and isinstance(case.body, dict):
        case.body["image"] = JPEG
    elif case.media_type == "application/octet-stream":
        case.body = JPEG
    elif case.path == "/v1/streams" and isinstance(case.body, dict):
        case.body = {**{key: case.body[key] for key in case.body.keys() & {"id", "max_fps"}}, "source": ""}
