"""Request bodies, read within the size limit, the budget and a deadline."""

from __future__ import annotations

import asyncio
import zlib

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from gridsight.core.errors import GridsightError, InputError, TooLargeError
from gridsight.service.budget import Share
from gridsight.service.connection import BODY_READER
from gridsight.service.state import Service, service_of

_SLOWEST_BYTES_PER_SECOND = 4096
_COST_OF_A_REQUEST, _COST_OF_A_CHUNK = 32 << 10, 64
_INFLATE_STEP = 4 << 20
_WINDOW_BITS = {"gzip": zlib.MAX_WBITS + 16, "deflate": zlib.MAX_WBITS}


async def read_body(request: Request, share: Share) -> bytes:
    """Decompressed. Bytes are reserved as they come, so a mere Content-Length holds none."""
    service = service_of(request)
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding != "identity" and encoding not in _WINDOW_BITS:
        raise HTTPException(415, f"the Content-Encoding '{encoding}' is not supported; use gzip, deflate or none")
    promised = int(request.headers.get("content-length", 0))
    _check_size(promised, service)
    share.check(promised)
    share.take(_COST_OF_A_REQUEST)

    body = await _Reader(service, share).read(request)
    return body if encoding == "identity" else await _inflate(body, encoding, service, share)


def _check_size(size: int, service: Service) -> None:
    if size > service.max_body:
        raise TooLargeError(
            f"the body is over the limit of {service.settings.max_body_mb} MiB (the setting max_body_mb); send less"
        )


async def _inflate(packed: bytes, encoding: str, service: Service, share: Share) -> bytes:
    inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
    chunks, size = [], 0
    while not inflater.eof:
        share.take(_INFLATE_STEP)
        try:
            chunk = await service.off_loop(inflater.decompress, packed, _INFLATE_STEP)
        except zlib.error as error:
            raise InputError(f"the body is not valid {encoding} data: {error}") from None
        if not inflater.eof and len(chunk) < _INFLATE_STEP:
            raise InputError(f"the {encoding} body is truncated")
        size += len(chunk)
        _check_size(size, service)
        chunks.append(chunk)
        packed = inflater.unconsumed_tail
    if inflater.unused_data:
        raise InputError(f"other data follows the {encoding} body")
    return await service.off_loop(b"".join, chunks)


class _Reader:
    """Takes chunks as they arrive, and wakes the request's task only at the end, or to refuse the body."""

    def __init__(self, service: Service, share: Share) -> None:
        self._service, self._share = service, share
        self._chunks: list[bytes] = []
        self._size = 0
        self._refusal: Exception | None = None
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        self._seconds = service.settings.upload_timeout
        self._deadline = self._loop.time() + self._seconds
        self._timer = self._loop.call_later(self._seconds, self._check_deadline)

    async def read(self, request: Request) -> bytes:
        request.scope[BODY_READER] = self._take_or_refuse
        try:
            more = True
            while more:
                # This gives what came before the reader was set, at once; then it only waits for the end.
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                self._take(message.get("body", b""))
                more = message.get("more_body", False)
            return b"".join(self._chunks)
        except asyncio.CancelledError:
            if self._refusal:
                raise self._refusal from None
            raise
        finally:
            del request.scope[BODY_READER]
            self._timer.cancel()
            self._chunks.clear()

    def _take(self, chunk: bytes) -> None:
        self._size += len(chunk)
        _check_size(self._size, self._service)
        self._share.take(len(chunk) + _COST_OF_A_CHUNK)
        self._chunks.append(chunk)
        # Never past the first allowance, so a quick start buys no long stall.
        self._deadline = min(self._deadline + len(chunk) / _SLOWEST_BYTES_PER_SECOND, self._loop.time() + self._seconds)

    def _take_or_refuse(self, chunk: bytes) -> None:
        try:
            self._take(chunk)
        except GridsightError as error:
            self._refuse(error)

    def _check_deadline(self) -> None:
        left = self._deadline - self._loop.time()
        if left > 0:
            self._timer = self._loop.call_later(left, self._check_deadline)
        else:
            detail = f"the upload stalled for {self._seconds:g} s (the setting upload_timeout)"
            self._refuse(HTTPException(408, detail, {"Connection": "close"}))

    def _refuse(self, error: Exception) -> None:
        if self._task and not self._refusal:
            self._refusal = error
            self._task.cancel()
