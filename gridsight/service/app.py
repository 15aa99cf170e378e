"""The FastAPI application."""

from __future__ import annotations

from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from gridsight.core.errors import InputError
from gridsight.service import deepstack, detect, events, kserve, openapi, reference, session, status, streams, web
from gridsight.service.gateway import Gateway
from gridsight.service.replies import error_reply
from gridsight.service.state import Service, service_of

ROUTERS = [module.router for module in (detect, streams, events, status, session, kserve, deepstack, reference, web)]
PUBLIC_PATHS = {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/docs", "/openapi.json", *web.FILES}
_ABOUT = (
    "Photos and cameras in, boxes out. Where a key is needed, send it as 'Authorization: Bearer KEY'. "
    "Errors are RFC 9457 problem documents, except on the KServe and DeepStack routes."
)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """With the key, which the gateway checks where FastAPI cannot see it."""
        document = super().openapi()
        document.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path, operations in document["paths"].items():
            for operation in operations.values():
                operation["security"] = [] if path in PUBLIC_PATHS else [{"key": []}]
                operation["responses"].setdefault("4XX", openapi.problem("Such as 401 for a missing key."))
                operation["responses"].pop("422", None)
        return document


def make_app(service: Service) -> FastAPI:
    app = _App(title="gridsight", version=version("gridsight"), description=_ABOUT, docs_url=None, redoc_url=None)
    app.state.service = service
    for router in ROUTERS:
        app.include_router(router, dependencies=[Depends(_check_editing)] if router is streams.router else [])
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _explain)
    app.add_middleware(Gateway, service=service, public=PUBLIC_PATHS, direct={detect.PATH: detect.detect})
    return app


async def _check_editing(request: Request) -> None:
    if request.method != "GET" and not service_of(request).settings.edit_cameras:
        raise HTTPException(403, "this service's cameras cannot be changed through the API (the setting edit_cameras)")


async def _explain(request: Request, error: Exception) -> Response:
    """FastAPI's own errors, in our forms."""
    path = request.scope["path"]
    if isinstance(error, RequestValidationError):
        error = InputError("; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()))
    elif isinstance(error, HTTPException) and error.detail == HTTPStatus(error.status_code).phrase:
        error.detail = f"there is no {request.method} {path}; /docs lists the routes"
    return error_reply(path, error)
