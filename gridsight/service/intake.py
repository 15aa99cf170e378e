"""Lets the kernel write a body straight to its place. On uvicorn's own way, each byte is copied three times more."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Callable

if TYPE_CHECKING:
    from gridsight.service.connection import Connection

# Shared, as it is parsed at once. Just over the 64 KiB at which uvicorn stops reading until the route asks for more.
_SCRATCH = memoryview(bytearray(80 << 10))


class Intake(asyncio.BufferedProtocol):
    """Stands between a transport and its connection."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._diversion: tuple[memoryview, Callable[[int], None]] | None = None

    def divert(self, space: memoryview, on_bytes: Callable[[int], None]) -> None:
        """`space` is as long as the rest of the body. The request's next message comes when it is full."""
        self._diversion = space, on_bytes

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._diversion[0] if self._diversion else _SCRATCH

    def buffer_updated(self, nbytes: int) -> None:
        if not self._diversion:
            self._connection.data_received(_SCRATCH[:nbytes])
            return
        space, on_bytes = self._diversion
        on_bytes(nbytes)
        if nbytes < len(space):
            self._diversion = space[nbytes:], on_bytes
        else:
            self._diversion = None
            self._connection.end_body()

    def connection_lost(self, exc: Exception | None) -> None:
        self._diversion = None
        self._connection.connection_lost(exc)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()
