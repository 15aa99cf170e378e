"""From a request's body, raw or a form, to a photo's result."""

from __future__ import annotations

import asyncio
from typing import NamedTuple

from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header
from starlette.requests import Request

from gridsight.core.errors import InputError
from gridsight.media.photo_parts import quick_parts_of
from gridsight.media.photos import Photo
from gridsight.pipeline.detector import Detector, Result
from gridsight.service.bodies import read_body
from gridsight.service.budget import Share
from gridsight.service.state import service_of

# Up to this size, parsing costs less than a trip to another thread.
_SMALL_BYTES = 1 << 20
_MOST_PARTS, _LONGEST_FIELD = 32, 4096
# The upright picture, the copy that is drawn on, and its JPEG.
_DRAWING_BYTES_PER_PIXEL = 7


class Upload(NamedTuple):
    image: bytes
    fields: dict[str, str]


async def read_upload(request: Request, share: Share) -> Upload:
    body = await read_body(request, share)
    kind, options = parse_options_header(request.headers.get("content-type", ""))
    boundary = options.get("boundary", "")
    if kind != "multipart/form-data" or not boundary or boundary.encode() not in body:
        return Upload(body, {})
    share.take(len(body))
    if len(body) <= _SMALL_BYTES:
        return _parse_form(body, boundary)
    return await service_of(request).off_loop(_parse_form, body, boundary)


def _parse_form(body: bytes, boundary: str) -> Upload:
    parts: list[tuple[MultipartSegment, list[bytes | bytearray]]] = []
    try:
        with PushMultipartParser(boundary, max_segment_count=_MOST_PARTS) as parser:
            for start in range(0, len(body), _SMALL_BYTES):
                for event in parser.parse(body[start : start + _SMALL_BYTES]):
                    if isinstance(event, MultipartSegment):
                        parts.append((event, []))
                    elif event:
                        parts[-1][1].append(event)
    except MultipartError as error:
        raise InputError(f"the form is truncated or malformed: {error}") from None
    images, fields = [], {}
    for part, chunks in parts:
        content = b"".join(chunks)
        if part.name in ("image", "file") or part.filename is not None:
            images.append(content)
        else:
            fields[str(part.name)] = content[:_LONGEST_FIELD].decode(errors="replace")
    if len(images) != 1:
        raise InputError(f"the form must hold one file, not {len(images)}; with curl, use -F image=@FILE")
    return Upload(images[0], fields)


def parse_fraction(name: str, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"{name} must be a number from 0 to 1, not '{text}'")


async def detect_photo(
    request: Request, share: Share, detector: Detector, image: bytes, threshold: float | None, to_draw: bool = False
) -> Result:
    parts = quick_parts_of(image)
    photo = Photo(image, parts) if parts else await service_of(request).off_loop(Photo, image)
    size = photo.decoding_bytes + to_draw * _DRAWING_BYTES_PER_PIXEL * photo.stored_width * photo.stored_height
    # The tiniest picture takes a whole run of the network, so it must fill the queue as fast.
    layout = detector.model.recipe.layout
    await share.wait_for(max(size, layout.width * layout.height * layout.channels), request.receive)
    return await asyncio.wrap_future(detector.submit(photo, threshold))
