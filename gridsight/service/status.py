"""The routes that tell about the service: probes, models and metrics."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from gridsight.service import openapi as api
from gridsight.service.replies import json_reply
from gridsight.service.state import service_of

router = APIRouter(tags=["Status"])

_MODEL = api.record(
    **dict.fromkeys(["name", "file", "backend", "backend_reason", "precision"], api.TEXT),
    **dict.fromkeys(["width", "height", "stride", "max_batch"], api.INTEGER),
    **dict.fromkeys(["labels", "devices"], api.array(api.TEXT)),
    **dict.fromkeys(["tensors", "settings"], api.record()),
)


@router.get(
    "/v1/models",
    summary="Each model's tensors, labels, backend and settings in force",
    responses={200: api.json_body("The first is the default.", api.record(models=api.array(_MODEL)))},
)
async def models(request: Request) -> Response:
    return json_reply({"models": [detector.model.description for detector in service_of(request).detectors.values()]})


@router.get("/healthz", summary="200 while the process works", responses={503: api.problem("It is about to exit.")})
@router.head("/healthz", include_in_schema=False)
async def health(request: Request) -> Response:
    service_of(request).check_health()
    return json_reply({"status": "ok"})


@router.get("/readyz", summary="200 once every model is loaded", responses={503: api.problem("Loading, or failed.")})
@router.head("/readyz", include_in_schema=False)
async def readiness(request: Request) -> Response:
    service_of(request).detector()
    return json_reply({"status": "ready"})


@router.get(
    "/metrics",
    summary="Prometheus metrics",
    response_class=Response,
    responses={200: api.body("Prometheus's text format.", {"text/plain": api.TEXT})},
)
async def metrics(request: Request) -> Response:
    return Response(generate_latest(service_of(request).metrics.registry), media_type=CONTENT_TYPE_LATEST)
