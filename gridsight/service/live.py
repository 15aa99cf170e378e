"""Replies that go on for as long as a camera does: server-sent results and MJPEG."""

from __future__ import annotations

import asyncio
import socket
import time
from collections import deque
from contextlib import suppress
from typing import AsyncIterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gridsight.core.detections import Detections
from gridsight.pipeline.camera import Camera
from gridsight.pipeline.detector import Result
from gridsight.service.replies import to_json
from gridsight.service.state import Service

_POLL_SECONDS, _GOODBYE_SECONDS, _KEEP_ALIVE_SECONDS = 0.2, 0.5, 15
_MOST_WAITING_RESULTS = 256
_MOST_UNSENT_BYTES = 64 << 10


class _Live(Response):
    """Ends promptly when the viewer leaves, the camera ends or the service stops, even if the viewer has stalled."""

    def __init__(self, service: Service, camera: Camera) -> None:
        self._service, self._camera = service, camera
        self._loop, self._wake = asyncio.get_running_loop(), asyncio.Event()
        self.status_code, self.background = 200, None
        # The second keeps nginx from gathering the stream.
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})

    @property
    def _over(self) -> bool:
        return self._service.stopping.is_set() or self._camera.state == "ended"

    def _chunks(self) -> AsyncIterator[bytes]:
        raise NotImplementedError

    def _on_result(self, result: Result) -> None:
        self._loop.call_soon_threadsafe(self._wake.set)

    async def _pause(self) -> None:
        """Until the next result, or the next poll."""
        await self._wake.wait()
        self._wake.clear()

    async def _pump(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async for chunk in self._chunks():
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        transport: asyncio.Transport = scope["transport"]
        # Else the kernel would queue megabytes, which a slow viewer sees as seconds of delay.
        with suppress(OSError, AttributeError):
            connection = transport.get_extra_info("socket")
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)
        unsubscribe = self._camera.subscribe(self._on_result)
        self._service.viewers += 1
        pump, gone = asyncio.ensure_future(self._pump(send)), asyncio.ensure_future(_departure(receive))
        try:
            while not (pump.done() or gone.done() or self._over):
                await asyncio.wait([pump, gone], timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                self._wake.set()
            await asyncio.wait([pump, gone], timeout=_GOODBYE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if pump.done():
                pump.result()
            if not pump.done() or (self._service.stopping.is_set() and transport.get_write_buffer_size()):
                transport.abort()  # closing would wait for the viewer to read
                await gone
        finally:
            unsubscribe()
            self._service.viewers -= 1
            pump.cancel()
            gone.cancel()


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Results(_Live):
    """Every result. A viewer that falls far behind loses the oldest."""

    media_type = "text/event-stream"

    def __init__(self, service: Service, camera: Camera) -> None:
        super().__init__(service, camera)
        # Without the frames, which would hold decoders' buffers.
        self._waiting: deque[tuple[int, float, Detections]] = deque(maxlen=_MOST_WAITING_RESULTS)

    def _on_result(self, result: Result) -> None:
        self._waiting.append((result.frame.index, result.frame.time, result.detections))
        super()._on_result(result)

    async def _chunks(self) -> AsyncIterator[bytes]:
        spoke = time.monotonic()
        while not self._over or self._waiting:
            if self._waiting:
                index, seconds, detections = self._waiting.popleft()
                yield b"data: %b\n\n" % to_json({"frame": index, "time": round(seconds, 6), **detections.to_dict()})
            elif time.monotonic() - spoke > _KEEP_ALIVE_SECONDS:
                yield b": waiting for the camera\n\n"  # or a proxy would hang up
            else:
                await self._pause()
                continue
            spoke = time.monotonic()


class Mjpeg(_Live):
    """The newest picture, whenever the viewer has taken the last."""

    media_type = "multipart/x-mixed-replace; boundary=frame"

    def __init__(self, service: Service, camera: Camera, max_side: int | None) -> None:
        super().__init__(service, camera)
        self._max_side = max_side

    async def _chunks(self) -> AsyncIterator[bytes]:
        shown = None
        yield b"--frame\r\n"
        while not self._over:
            snapshot = self._service.snapshots.take(self._camera, self._max_side)
            if snapshot is None or snapshot.tag == shown:
                await self._pause()
                continue
            shown, jpeg = snapshot.tag, await asyncio.wrap_future(snapshot.jpeg)
            # The boundary follows at once, as browsers show a picture only when they see it.
            yield b"Content-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n--frame\r\n" % (len(jpeg), jpeg)
