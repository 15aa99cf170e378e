"""What uvicorn's connections lack: bounds on their number, on a request's head and on a client that does not read."""

from __future__ import annotations

import asyncio
import resource
from collections import deque
from functools import lru_cache
from http import HTTPStatus
from typing import ClassVar

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from gridsight.service.intake import Intake
from gridsight.service.replies import PROBLEM_TYPE, problem, to_json

IDLE_SECONDS = 75
"""From a connection's start, or a reply's end, to the end of the next request's head. Also for a client to read."""
_MOST_HEAD_BYTES = 64 << 10
_MOST_PIPELINED = 32


@lru_cache(maxsize=None)
def most_connections() -> int:
    """Cameras, recordings and the database need descriptors too."""
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4, 4096)


class Connection(HttpToolsProtocol):
    _idle: ClassVar[dict[Connection, asyncio.TimerHandle]] = {}
    """Those that wait for a request, the longest first."""
    _unread_timer: asyncio.TimerHandle | None = None
    _head_bytes = 0
    """Since the last piece of a body, so that trailers count too."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_protocol(Intake(self))
        self._unanswered: deque[RequestResponseCycle] = deque()
        if len(self.connections) > most_connections() and self._idle:
            oldest = next(iter(self._idle))
            oldest._end_idling()
            oldest.transport.abort()
        self._start_idling()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_idling()
        self.resume_writing()
        for cycle in self._unanswered:  # of pipelined requests, uvicorn tells only the last
            cycle.disconnected = True
            cycle.message_event.set()
        self._unanswered.clear()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_timer = self.loop.call_later(IDLE_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread_timer:
            self._unread_timer.cancel()

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        self._head_bytes += len(data)
        try:
            while rest := self._parse(data):
                data = rest
        except httptools.HttpParserError:
            self._refuse(400, "the request is not valid HTTP/1.1; for HTTPS, put a proxy in front of gridsight")
        if self._head_bytes > _MOST_HEAD_BYTES:
            self._refuse(431, f"the request's headers are over the limit of {_MOST_HEAD_BYTES >> 10} KiB")

    def _parse(self, data: bytes | memoryview) -> bytes | None:
        """The parser drops the body of a request that offers HTTP/2, as Java's do. Gives that without the offer."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            if method == b"CONNECT":
                raise httptools.HttpParserError from None
            headers = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
            self.parser = httptools.HttpRequestParser(self)
            return b"%b %b HTTP/%b\r\n%b\r\n%b" % (method, self.url, version, headers, bytes(data[upgrade.args[0] :]))
        return None

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        if len(self._unanswered) > _MOST_PIPELINED:
            self.transport.abort()
            raise OverflowError  # which stops the parser
        self._end_idling()
        self._head_bytes = 0
        self.scope["transport"] = self.transport  # type: ignore[typeddict-unknown-key]  # for viewers and bodies
        super().on_headers_complete()
        self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def end_body(self) -> None:
        """Of one whose end went past the parser, which still waits for it."""
        self.parser = httptools.HttpRequestParser(self)
        self.on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()
        if not self._unanswered:
            self._start_idling()

    def _start_idling(self) -> None:
        self._end_idling()
        self._idle[self] = self.loop.call_later(IDLE_SECONDS, self.transport.abort)

    def _end_idling(self) -> None:
        if timer := self._idle.pop(self, None):
            timer.cancel()

    def _refuse(self, status: int, detail: str) -> None:
        if self.transport.is_closing():
            return
        body = to_json(problem(status, detail))
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: {PROBLEM_TYPE}\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        self.transport.close()
