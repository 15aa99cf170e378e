"""DeepStack's and CodeProject.AI's detection route, for Frigate and Home Assistant."""

from __future__ import annotations

from typing import Any, Mapping

from fastapi import APIRouter, Request, Response

from gridsight.core.detections import Detections
from gridsight.service import openapi as api
from gridsight.service.access import key_needed
from gridsight.service.replies import DEEPSTACK_PREFIX, json_reply
from gridsight.service.state import service_of
from gridsight.service.uploads import detect_photo, parse_fraction, read_upload

router = APIRouter(tags=["DeepStack"])

# One more overruns Frigate's array of results.
_MOST_PREDICTIONS = 20
_CORNERS = ("x_min", "y_min", "x_max", "y_max")
_PREDICTION = api.record(label=api.TEXT, confidence=api.FRACTION, **dict.fromkeys(_CORNERS, api.INTEGER))
_FORM = api.record(image=api.BINARY, api_key=api.TEXT, min_confidence=api.FRACTION)
_DESCRIPTION: dict[str, Any] = {
    "openapi_extra": {"requestBody": api.body("The key may be given here.", {"multipart/form-data": _FORM})},
    "responses": {
        200: api.json_body("The best 20 at most.", api.record(success=api.BOOLEAN, predictions=api.array(_PREDICTION))),
        "4XX": api.json_body("An error.", api.record(success=api.BOOLEAN, error=api.TEXT)),
    },
}


@router.post(f"{DEEPSTACK_PREFIX}detection", summary="Detect with the first model", **_DESCRIPTION)
async def detect_with_first_model(request: Request) -> Response:
    return await _detect(request, None)


@router.post(f"{DEEPSTACK_PREFIX}custom/{{model}}", summary="Detect with a named model", **_DESCRIPTION)
async def detect_with_named_model(request: Request, model: str) -> Response:
    return await _detect(request, model)


async def _detect(request: Request, model: str | None) -> Response:
    service = service_of(request)
    admitted = service.access.admits(dict(request.headers.raw))
    with (service.budget if admitted else service.budget_before_key).share() as for_body:
        image, fields = await read_upload(request, for_body)
        if not admitted and not service.access.is_key(fields.get("api_key", "").encode()):
            raise key_needed()
        threshold = parse_fraction("min_confidence", fields.get("min_confidence") or None)
        with service.budget.share() as share:
            found = (await detect_photo(request, share, service.detector(model), image, threshold)).detections
    return json_reply({"success": True, "predictions": _predictions(found, service.settings.deepstack_labels)})


def _predictions(found: Detections, renames: Mapping[str, str | None]) -> list[dict[str, Any]]:
    renames = {label.lower(): name for label, name in renames.items()}
    predictions = []
    for detection in found.to_dict()["detections"]:
        label = detection["label"].lower()
        label = renames.get(label, label)
        if label:
            corners = dict(zip(_CORNERS, map(round, detection["box"])))
            predictions.append({"label": label, "confidence": min(detection["confidence"], 1.0), **corners})
    return predictions[:_MOST_PREDICTIONS]
