"""JSON replies, and errors in the form that each protocol's clients expect."""

from __future__ import annotations

import logging
from http import HTTPStatus
from typing import Any, Mapping

import orjson
from starlette.exceptions import HTTPException
from starlette.responses import Response

from gridsight.core.errors import BusyError, GridsightError, InputError, SettingsError, TooLargeError

log = logging.getLogger(__name__)

KSERVE_PREFIX = "/v2"
DEEPSTACK_PREFIX = "/v1/vision/"
PROBLEM_TYPE = "application/problem+json"
_LONGEST_DETAIL = 2000
_STATUSES = ((TooLargeError, 413), (InputError, 400), (SettingsError, 400), (BusyError, 503), (GridsightError, 500))


def to_json(content: Any) -> bytes:
    return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)


def json_reply(content: Any) -> Response:
    return Response(to_json(content), media_type="application/json")


def problem(status: int, detail: str) -> dict[str, Any]:
    """RFC 9457."""
    return {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "detail": detail}


def error_reply(path: str, error: Exception) -> Response:
    status, detail, headers = _explain(error)
    if len(detail) > _LONGEST_DETAIL:  # it quotes the client, between the cause and the remedy
        detail = f"{detail[: _LONGEST_DETAIL // 2]} ... {detail[-_LONGEST_DETAIL // 2 :]}"
    detail = detail.encode(errors="replace").decode()
    if status == 503:
        headers = {"Retry-After": "1", **headers}
    if f"{path}/".startswith(f"{KSERVE_PREFIX}/"):
        return Response(to_json({"error": detail}), status, headers, "application/json")
    if path.startswith(DEEPSTACK_PREFIX):
        content = {"success": False, "error": detail, "predictions": []}
        return Response(to_json(content), status, headers, "application/json")
    return Response(to_json(problem(status, detail)), status, headers, PROBLEM_TYPE)


def _explain(error: Exception) -> tuple[int, str, Mapping[str, str]]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail, error.headers or {}
    for kind, status in _STATUSES:
        if isinstance(error, kind):
            if status == 500:
                log.error("%s", error)
            return status, str(error), {}
    log.error("a request failed", exc_info=error)
    return 500, "gridsight failed unexpectedly; its log has the cause", {}
