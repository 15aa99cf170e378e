"""`/v1/streams`: cameras, and their results, pictures, zones and lines."""

import asyncio
from typing import Any, Dict, Optional
from urllib.parse import quote

import orjson
from fastapi import APIRouter, Query, Request, Response
from starlette.exceptions import HTTPException

from gridsight.core.errors import BusyError, InputError, SettingsError, TooLargeError
from gridsight.media.draw import annotated_jpeg
from gridsight.pipeline.camera import Camera
from gridsight.pipeline.camera_supervisor import CameraExistsError
from gridsight.service import openapi as api
from gridsight.service.bodies import read_body
from gridsight.service.detect import RESULT_SCHEMA
from gridsight.service.live import Mjpeg, Results
from gridsight.service.replies import json_reply, to_json
from gridsight.service.state import Service, service_of

router = APIRouter(prefix="/v1/streams", tags=["Cameras"])

MAX_VIEWERS = 512
# Few, so that viewers share their pictures.
_SIZES = (320, 640, 1280, 1920)
_SIZE = Query(None, description=f"Scale down to this longest side: one of {', '.join(map(str, _SIZES))}.")
_DRAWN = Query(True, description="false leaves out the zones and lines, and the ETag.")
# The second has room for the most zones, with the most corners.
_LONGEST_CAMERA, _LONGEST_REGIONS = 16 << 10, 256 << 10
_BY_LABEL = {"type": "object", "additionalProperties": api.NUMBER}
_ZONE_COUNTS = api.record(**dict.fromkeys(["occupancy", "entered", "left", "dwell_seconds"], _BY_LABEL))
_LINE_COUNTS = api.record(**dict.fromkeys(["in", "out"], _BY_LABEL))
_REGION = api.record(
    name=api.TEXT,
    points=api.array(api.array(api.FRACTION, minItems=2, maxItems=2)),
    classes=api.array(api.TEXT),
    anchor={**api.TEXT, "enum": ["bottom", "center"]},
)
_REGIONS = api.record(zones=api.array(_REGION), lines=api.array(_REGION))
_STATUS = api.record(
    **dict.fromkeys(["id", "source", "model"], api.TEXT),
    state={**api.TEXT, "enum": ["connecting", "live", "retrying", "ended"]},
    **dict.fromkeys(["frames", "dropped", "retries", "carried", "tracks"], api.INTEGER),
    **dict.fromkeys(["error", "decoder"], api.nullable(api.TEXT)),
    **dict.fromkeys(["width", "height"], api.nullable(api.INTEGER)),
    fps=api.NUMBER,
    latency_ms=api.nullable(api.record(p50=api.NUMBER, p99=api.NUMBER)),
    outputs=api.record(),
    zones={"type": "object", "additionalProperties": _ZONE_COUNTS},
    lines={"type": "object", "additionalProperties": _LINE_COUNTS},
)
_NEW = api.record(id=api.TEXT, source=api.TEXT, model=api.TEXT, max_fps=api.NUMBER)
_UNKNOWN: Dict[Any, Any] = {404: api.problem("No camera has that id.")}
_ENDED: Dict[Any, Any] = {204: {"description": "The video has ended."}, **_UNKNOWN}


@router.get(
    "", summary="Every camera's state", responses={200: api.json_body("", api.record(streams=api.array(_STATUS)))}
)
async def list_streams(request: Request) -> Response:
    service = service_of(request)
    return json_reply({"streams": [service.status_of(camera) for camera in service.cameras.list()]})


@router.post(
    "",
    status_code=201,
    summary="Add a network camera, which is kept across restarts",
    openapi_extra={"requestBody": api.json_body("`model` and `max_fps` are optional.", _NEW)},
    responses={201: api.json_body("It connects in the background.", _STATUS), 409: api.problem("The id is taken.")},
)
async def add_stream(request: Request) -> Response:
    service = service_of(request)
    values = await _read_json(request, _LONGEST_CAMERA, '{"id": "door", "source": "rtsp://host/stream"}')
    camera = await _change(service.cameras.add, values)
    headers = {"Location": f"{router.prefix}/{quote(camera.id)}"}
    return Response(to_json(service.status_of(camera)), 201, headers, "application/json")


@router.get("/{id}", summary="One camera's state", responses={200: api.json_body("", _STATUS), **_UNKNOWN})
async def get_stream(request: Request, id: str) -> Response:
    service = service_of(request)
    return json_reply(service.status_of(_camera(service, id)))


@router.delete("/{id}", status_code=204, summary="Remove a camera", responses=_UNKNOWN)
async def remove_stream(request: Request, id: str) -> Response:
    service = service_of(request)
    if not await _change(service.cameras.remove, id):
        raise _unknown(id)
    return Response(status_code=204)


@router.get("/{id}/regions", summary="Its zones and lines", responses={200: api.json_body("", _REGIONS), **_UNKNOWN})
async def get_regions(request: Request, id: str) -> Response:
    return json_reply(_camera(service_of(request), id).settings.regions.model_dump())


@router.put(
    "/{id}/regions",
    summary="Replace its zones and lines, which are kept across restarts",
    openapi_extra={"requestBody": api.json_body("Points are x and y, as fractions of the picture.", _REGIONS)},
    responses={200: api.json_body("Those that are unchanged keep their counts.", _REGIONS), **_UNKNOWN},
)
async def set_regions(request: Request, id: str) -> Response:
    service = service_of(request)
    values = await _read_json(request, _LONGEST_REGIONS, '{"lines": [{"name": "a", "points": [[0, 0], [1, 1]]}]}')
    camera = await _change(service.cameras.set_regions, id, values)
    if camera is None:
        raise _unknown(id)
    return json_reply(camera.settings.regions.model_dump())


@router.get(
    "/{id}/detections",
    summary="Results as server-sent events",
    response_class=Response,
    responses={
        200: api.body(
            "Each event's data is one result.",
            {Results.media_type: api.record(frame=api.INTEGER, time=api.NUMBER, **RESULT_SCHEMA["properties"])},
        ),
        **_ENDED,
    },
)
async def stream_detections(request: Request, id: str) -> Response:
    service = service_of(request)
    camera = _camera(service, id)
    return _refusal(service, camera) or Results(service, camera)


@router.get(
    "/{id}/annotated.mjpg",
    summary="Video with boxes, as MJPEG",
    response_class=Response,
    responses={200: api.body("JPEG pictures.", {"multipart/x-mixed-replace": api.BINARY}), **_ENDED},
)
async def stream_video(request: Request, id: str, size: Optional[int] = _SIZE) -> Response:
    service = service_of(request)
    camera = _camera(service, id)
    return _refusal(service, camera) or Mjpeg(service, camera, _checked(size))


@router.get(
    "/{id}/snapshot.jpg",
    summary="The newest picture, with its boxes",
    response_class=Response,
    responses={
        200: api.body("With an ETag, for If-None-Match.", {"image/jpeg": api.BINARY}),
        503: api.problem("The camera is not connected."),
        **_UNKNOWN,
    },
)
async def stream_snapshot(request: Request, id: str, size: Optional[int] = _SIZE, regions: bool = _DRAWN) -> Response:
    service = service_of(request)
    camera, size = _camera(service, id), _checked(size)
    # The last picture of a lost camera would pass for the present.
    latest = None if camera.state == "retrying" else camera.latest
    if latest and not regions:
        jpeg = await service.off_loop(annotated_jpeg, latest.frame, latest.detections.updated(scene=None), size)
        return Response(jpeg, headers={"Cache-Control": "no-store"}, media_type="image/jpeg")
    snapshot = service.snapshots.take(camera, size) if latest else None
    if snapshot is None:
        raise BusyError(f"the camera '{id}' has no picture now: {camera.status()['error'] or 'it is connecting'}")
    headers = {"ETag": f'"{snapshot.tag}"', "Cache-Control": "no-store"}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(await asyncio.wrap_future(snapshot.jpeg), headers=headers, media_type="image/jpeg")


async def _read_json(request: Request, limit: int, example: str) -> Any:
    with service_of(request).budget.share() as share:
        body = await read_body(request, share)
    if len(body) > limit:
        raise TooLargeError(f"the description is over the limit of {limit >> 10} KiB")
    try:
        return orjson.loads(body.decode("utf-8-sig"))
    except ValueError:
        raise InputError(f"the body must be JSON, such as {example}") from None


async def _change(change: Any, *arguments: Any) -> Any:
    """On the loop's own threads: it waits for a disk or a camera, which must not hold up the workers of uploads."""
    try:
        return await asyncio.get_running_loop().run_in_executor(None, change, *arguments)
    except CameraExistsError as error:
        raise HTTPException(409, str(error)) from None
    except SettingsError as error:  # the file of cameras, which is no fault of the client's
        raise BusyError(str(error)) from None


def _camera(service: Service, id: str) -> Camera:
    camera = service.cameras.get(id)
    if camera is None:
        raise _unknown(id)
    return camera


def _unknown(id: str) -> HTTPException:
    return HTTPException(404, f"no camera has the id '{id}'; {router.prefix} lists them")


def _checked(size: Optional[int]) -> Optional[int]:
    if size is not None and size not in _SIZES:
        raise InputError(f"size must be one of {', '.join(map(str, _SIZES))}, not {size}")
    return size


def _refusal(service: Service, camera: Camera) -> Optional[Response]:
    if service.viewers >= MAX_VIEWERS:
        raise BusyError(f"{MAX_VIEWERS} viewers are connected already; publish to an RTSP server to reach more")
    # 204 tells a browser's EventSource to stop reconnecting.
    return Response(status_code=204) if camera.state == "ended" else None
