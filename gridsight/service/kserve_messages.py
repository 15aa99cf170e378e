"""KServe v2 inference requests and replies, with Triton's binary extension."""

from __future__ import annotations

import math
from typing import Any, Dict, List, Literal, Optional

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from gridsight.core.errors import InputError, TooLargeError
from gridsight.core.layout import Tensor
from gridsight.pipeline.batcher import Batcher
from gridsight.service.replies import to_json

HEADER_LENGTH = "Inference-Header-Content-Length"
FP32 = np.dtype("<f4")
# Parsed, each value of a JSON text takes many times the bytes that it took to write.
_BYTES_PER_JSON_VALUE, _MOST_JSON_VALUES = 128, 5_000_000
_UNSUPPORTED = ("classification", "shared_memory_region")


class _Named(BaseModel):
    name: str
    parameters: Dict[str, Any] = {}


class _Input(_Named):
    shape: List[int] = Field(max_length=8)
    datatype: Literal["FP32"]
    data: Any = None


class _Request(BaseModel):
    id: Optional[str] = None
    parameters: Dict[str, Any] = {}
    inputs: List[_Input] = Field(min_length=1, max_length=1)
    outputs: List[_Named] = Field(default=[], max_length=2)


def json_length(body: bytes, header: str | None) -> int:
    if header is None:
        return len(body)
    if not (header.isdecimal() and len(header) < 20 and int(header) <= len(body)):
        raise InputError(f"{HEADER_LENGTH} must be a number of bytes within the body's {len(body)}, not '{header}'")
    return int(header) or len(body)


def working_bytes(body: bytes, length: int) -> int:
    """About the most memory that `infer` needs beside the body."""
    values = sum(body.count(mark, 0, length) for mark in (b",", b"[", b"{"))
    if values > _MOST_JSON_VALUES:
        raise TooLargeError(f"the JSON has more than {_MOST_JSON_VALUES} values; send the tensor as binary data")
    return 2 * len(body) + values * _BYTES_PER_JSON_VALUE


def infer(batcher: Batcher, body: bytes, length: int) -> tuple[bytes, int | None]:
    """The reply's body, and the length of its JSON if tensors follow that."""
    model = batcher.model
    request, layout = _parse(memoryview(body)[:length]), model.recipe.layout
    tensors = (layout.coverage, layout.boxes)
    wanted = [(output, _index(output, tensors)) for output in request.outputs or [_Named(name=t.name) for t in tensors]]
    results = batcher.infer(_batch(request.inputs[0], layout.input, memoryview(body)[length:]))

    outputs, binary = [], []
    for output, index in wanted:
        values = np.ascontiguousarray(results[index], FP32)
        entry: dict[str, Any] = {"name": output.name, "datatype": "FP32", "shape": values.shape}
        if output.parameters.get("binary_data", request.parameters.get("binary_data_output")):
            entry["parameters"] = {"binary_data_size": values.nbytes}
            binary.append(values.tobytes())
        else:
            entry["data"] = values.ravel()
        outputs.append(entry)
    identity = {} if request.id is None else {"id": request.id}
    head = to_json({**identity, "model_name": model.name, "model_version": "1", "outputs": outputs})
    return b"".join([head, *binary]), len(head) if binary else None


def _parse(text: memoryview) -> _Request:
    try:
        return _Request.model_validate(orjson.loads(text))
    except orjson.JSONDecodeError as error:
        raise InputError(f"the request is not JSON ({error}); binary data needs the header {HEADER_LENGTH}") from None
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise InputError(f"{'.'.join(map(str, first['loc'])) or 'the request'}: {first['msg']}") from None


def _index(given: _Named, tensors: tuple[Tensor, ...]) -> int:
    for parameter in _UNSUPPORTED:
        if given.parameters.get(parameter):
            raise InputError(f"the parameter '{parameter}' is not supported")
    for index, tensor in enumerate(tensors):
        # TAO's clients write the names with ':0' or without, by their age.
        if tensor.name in (given.name, f"{given.name}:0") or given.name == f"{tensor.name}:0":
            return index
    raise InputError(f"unexpected tensor '{given.name}'; the model has {', '.join(t.name for t in tensors)}")


def _batch(given: _Input, tensor: Tensor, binary: memoryview) -> NDArray[Any]:
    _index(given, (tensor,))
    if tuple(given.shape[1:]) != tensor.shape[1:] or given.shape[0] < 1:
        raise InputError(f"'{given.name}' must have the shape {[-1, *tensor.shape[1:]]}, not {given.shape}")
    count = math.prod(given.shape)
    if given.data is None:
        stated = given.parameters.get("binary_data_size")
        if not stated == len(binary) == count * FP32.itemsize:
            raise InputError(
                f"'{given.name}' needs data, or {count * FP32.itemsize} bytes of binary data; "
                f"binary_data_size is {stated} and {len(binary)} bytes follow the JSON"
            )
        # The JSON's length may leave the floats unaligned.
        return np.require(np.frombuffer(binary, FP32).reshape(given.shape), requirements="A")
    try:
        with np.errstate(over="ignore"):
            values = np.array(given.data, FP32)
    except (TypeError, ValueError):
        raise InputError(f"the data of '{given.name}' must be numbers, flat or evenly nested") from None
    if values.size != count or binary or not np.isfinite(values).all():
        raise InputError(f"'{given.name}' needs {count} finite numbers and no binary data; it has {values.size} values")
    return values.reshape(given.shape)
