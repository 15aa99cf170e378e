"""`POST /v1/detect`. The gateway calls it directly, so it takes nothing but the request."""

from __future__ import annotations

from urllib.parse import parse_qsl

from fastapi import APIRouter, Request, Response

from gridsight.core.errors import InputError
from gridsight.media.draw import annotated_jpeg
from gridsight.service import openapi as api
from gridsight.service.replies import json_reply
from gridsight.service.state import service_of
from gridsight.service.uploads import detect_photo, parse_fraction, read_upload

router = APIRouter(tags=["Detection"])
PATH = "/v1/detect"

_OPTIONS = {
    "model": (api.TEXT, "A name from /v1/models. By default, the first."),
    "threshold": (api.FRACTION, "The lowest confidence to report, in place of the model's."),
    "annotate": (api.BOOLEAN, "Reply with a JPEG that shows the boxes."),
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_BOX = api.array(api.NUMBER, minItems=4, maxItems=4, description="x1, y1, x2, y2 in pixels of the upright picture")
_DETECTION = api.record(
    label=api.TEXT,
    class_id=api.INTEGER,
    confidence=api.FRACTION,
    box=_BOX,
    parent={**api.INTEGER, "description": "From a cascade: the place in this list of the box that it was found in."},
    track_id={**api.INTEGER, "description": "From a camera that tracks."},
)
RESULT_SCHEMA = api.record(
    width=api.INTEGER,
    height=api.INTEGER,
    detections=api.array(_DETECTION),
)


@router.post(
    PATH,
    summary="Find objects in a photo",
    openapi_extra={
        "parameters": [api.query(name, *details) for name, details in _OPTIONS.items()],
        "requestBody": api.body(
            "A JPEG, PNG, WebP, BMP or TIFF file: the body itself, whatever its Content-Type, or a form's one file.",
            {"application/octet-stream": api.BINARY, "multipart/form-data": api.record(image=api.BINARY)},
        ),
    },
    responses={
        200: api.body("By falling confidence.", {"application/json": RESULT_SCHEMA, "image/jpeg": api.BINARY}),
        400: api.problem("The image or a parameter cannot be used."),
        404: api.problem("No model has that name."),
        408: api.problem("The upload stalled."),
        413: api.problem("The body or the picture is over its limit."),
        503: api.problem("The models are loading or the queue is full; see Retry-After."),
    },
)
async def detect(request: Request) -> Response:
    service = service_of(request)
    query = request.scope["query_string"]
    options = dict(parse_qsl(query.decode("latin-1"), keep_blank_values=True)) if query else {}
    service.detector(options.get("model"))  # refuse before the upload
    with service.budget.share() as share:
        image, fields = await read_upload(request, share)
        model, threshold, annotate = _read_options({**fields, **options})
        result = await detect_photo(request, share, service.detector(model), image, threshold, annotate)
        if annotate:
            return Response(await service.off_loop(annotated_jpeg, *result), media_type="image/jpeg")
        return json_reply(result.detections.to_dict())


def _read_options(options: dict[str, str]) -> tuple[str | None, float | None, bool]:
    for name in options:
        if name not in _OPTIONS:
            raise InputError(f"unknown parameter '{name}'; known: {', '.join(_OPTIONS)}")
    annotate = options.get("annotate", "false").lower()
    if annotate not in _BOOLEANS:
        raise InputError(f"annotate must be true or false, not '{annotate}'")
    return options.get("model"), parse_fraction("threshold", options.get("threshold")), _BOOLEANS[annotate]
