"""KServe v2 over HTTP: the network's raw tensors, as Triton serves them."""

from __future__ import annotations

import math
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from gridsight.core.layout import Tensor
from gridsight.engines.model import Model
from gridsight.service import kserve_messages as messages
from gridsight.service import openapi as api
from gridsight.service.bodies import read_body
from gridsight.service.replies import KSERVE_PREFIX, json_reply
from gridsight.service.state import service_of

_ERRORS: dict[int | str, Any] = {"4XX": api.json_body("An error.", api.record(error=api.TEXT))}
router = APIRouter(prefix=KSERVE_PREFIX, tags=["KServe v2"], responses=_ERRORS)
_model_routes = APIRouter()

_PLATFORMS = {"tensorrt": "tensorrt_plan", "cpu": "onnxruntime_onnx"}
_ROOM_FOR_JSON = 4096
_TENSOR = api.record(
    name=api.TEXT,
    datatype={"const": "FP32"},
    shape=api.array(api.INTEGER),
    data=api.array(api.NUMBER),
    parameters=api.record(binary_data_size=api.INTEGER),
)
_WANTED = api.record(name=api.TEXT, parameters=api.record(binary_data=api.BOOLEAN))


def _json_or_binary(schema: Any) -> dict[str, Any]:
    text = f"JSON; or JSON of the length in {messages.HEADER_LENGTH}, and then each tensor's bytes."
    return api.body(text, {"application/json": schema, "application/octet-stream": api.BINARY})


@router.get("", summary="The server's metadata")
async def server_metadata() -> Response:
    extensions = ["binary_tensor_data", "model_configuration"]
    return json_reply({"name": "gridsight", "version": version("gridsight"), "extensions": extensions})


@router.get("/health/live", summary="Whether the process answers")
async def server_live(request: Request) -> Response:
    service_of(request).check_health()
    return json_reply({"live": True})


@router.get("/health/ready", summary="Whether the models are loaded")
async def server_ready(request: Request) -> Response:
    return json_reply({"ready": bool(service_of(request).detectors)})


@_model_routes.get("/ready", summary="Whether a model is loaded")
async def model_ready(request: Request, name: str) -> Response:
    return json_reply({"name": _model(request, name).name, "ready": True})


@_model_routes.get("", summary="A model's tensors")
async def model_metadata(request: Request, name: str) -> Response:
    def entry(tensor: Tensor) -> dict[str, Any]:
        return {"name": tensor.name, "datatype": "FP32", "shape": [-1, *tensor.shape[1:]]}

    model = _model(request, name)
    layout = model.recipe.layout
    tensors = {"inputs": [entry(layout.input)], "outputs": [entry(layout.coverage), entry(layout.boxes)]}
    return json_reply({"name": name, "versions": ["1"], "platform": _PLATFORMS[model.backend], **tensors})


@_model_routes.get("/config", summary="A model's configuration, as Triton gives it")
async def model_config(request: Request, name: str) -> Response:
    def entry(tensor: Tensor) -> dict[str, Any]:
        return {"name": tensor.name, "data_type": "TYPE_FP32", "dims": tensor.shape[1:]}

    model = _model(request, name)
    layout = model.recipe.layout
    picture_bytes = math.prod(layout.input.shape[1:]) * messages.FP32.itemsize
    return json_reply(
        {
            "name": name,
            "platform": _PLATFORMS[model.backend],
            # A batch is split to suit the engine, so only the body's limit bounds it.
            "max_batch_size": max(1, (service_of(request).max_body - _ROOM_FOR_JSON) // picture_bytes),
            "input": [{**entry(layout.input), "format": "FORMAT_NCHW"}],
            "output": [entry(layout.coverage), entry(layout.boxes)],
        }
    )


@_model_routes.post(
    "/infer",
    summary="Run the network on a preprocessed batch",
    openapi_extra={
        "requestBody": _json_or_binary(api.record(id=api.TEXT, inputs=api.array(_TENSOR), outputs=api.array(_WANTED)))
    },
    responses={200: _json_or_binary(api.record(id=api.TEXT, model_name=api.TEXT, outputs=api.array(_TENSOR)))},
)
async def infer(request: Request, name: str) -> Response:
    service, model = service_of(request), _model(request, name)
    with service.budget.share() as share:
        body = await read_body(request, share)
        length = messages.json_length(body, request.headers.get(messages.HEADER_LENGTH))
        await share.wait_for(await service.off_loop(messages.working_bytes, body, length), request.receive)
        reply, reply_length = await service.off_loop(messages.infer, service.detector(model.name).batcher, body, length)
    if reply_length is None:
        return Response(reply, media_type="application/json")
    return Response(reply, headers={messages.HEADER_LENGTH: str(reply_length)}, media_type="application/octet-stream")


def _model(request: Request, name: str) -> Model:
    model = service_of(request).detector(name).model
    if request.path_params.get("version", "1") != "1":
        raise HTTPException(404, f"the model '{name}' has only the version 1")
    return model


router.include_router(_model_routes, prefix="/models/{name}")
router.include_router(_model_routes, prefix="/models/{name}/versions/{version}", include_in_schema=False)
