"""The bounds on a connection that uvicorn lacks: on the time and the size of a request's head."""

from __future__ import annotations

import asyncio
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gridsight.service.replies import PROBLEM_TYPE, problem, to_json

IDLE_SECONDS = 75
"""From a connection's start, or a reply's end, to the end of the next request's head."""
_MOST_HEAD_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    _idle_timer: asyncio.TimerHandle
    _in_head, _head_bytes = True, 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle_timer = self.loop.call_later(IDLE_SECONDS, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._in_head:
            self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _MOST_HEAD_BYTES and not self.transport.is_closing():
            self._refuse(431, f"the request's headers are over the limit of {_MOST_HEAD_BYTES >> 10} KiB")

    def on_headers_complete(self) -> None:
        self._idle_timer.cancel()
        self._in_head, self._head_bytes = False, 0
        self.scope["transport"] = self.transport  # type: ignore[typeddict-unknown-key]  # to cut off a stalled viewer
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._in_head = True
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete:  # else the client has already sent another request
            self._idle_timer.cancel()
            self._idle_timer = self.loop.call_later(IDLE_SECONDS, self.transport.abort)

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "the request is not valid HTTP/1.1; for HTTPS, put a proxy in front of gridsight")

    def _refuse(self, status: int, detail: str) -> None:
        body = to_json(problem(status, detail))
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: {PROBLEM_TYPE}\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        self.transport.close()
