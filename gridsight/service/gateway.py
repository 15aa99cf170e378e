"""The one middleware: access, errors and metrics for every request."""

from __future__ import annotations

import asyncio
import time
from typing import Awaitable, Callable, Collection, Mapping

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gridsight.core.errors import BusyError
from gridsight.service.access import key_needed
from gridsight.service.replies import DEEPSTACK_PREFIX, error_reply
from gridsight.service.state import Service

Endpoint = Callable[[Request], Awaitable[Response]]
_SAFETY_HEADERS = [(b"x-content-type-options", b"nosniff")]


class Gateway:
    """Every path needs the key but those in `public`. A POST to one of `direct` skips FastAPI's routing."""

    def __init__(self, app: ASGIApp, service: Service, public: Collection[str], direct: Mapping[str, Endpoint]) -> None:
        self._app, self._service, self._public, self._direct = app, service, public, direct

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, started, answered = scope["path"], time.perf_counter(), False

        async def answer(message: Message) -> None:
            nonlocal answered
            if not answered:
                answered = True
                message["headers"] = [*message["headers"], *_SAFETY_HEADERS]
                route = getattr(scope.get("endpoint"), "__name__", "other")
                self._service.metrics.count_request(route, message["status"], time.perf_counter() - started)
            await send(message)

        try:
            try:
                await self._route(scope, receive, answer)
            except ClientDisconnect:
                pass
            except Exception as error:
                if answered:
                    raise
                await error_reply(path, error)(scope, receive, answer)
                # A failed future and its error's frames form a cycle, which would hold the upload outside the budget.
                error.__traceback__ = error.__context__ = None
        except asyncio.CancelledError:
            if not self._service.stopping.is_set():
                raise
            if not answered:
                reason = self._service.fault or "the service is shutting down"
                await error_reply(path, BusyError(reason))(scope, receive, answer)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        self._check_access(path, dict(scope["headers"]))
        if path in self._direct and scope["method"] == "POST":
            scope["endpoint"] = endpoint = self._direct[path]
            reply = await endpoint(Request(scope, receive))
            await reply(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check_access(self, path: str, headers: dict[bytes, bytes]) -> None:
        access = self._service.access
        access.check_site(headers)
        # DeepStack's routes check the key themselves, as it may be a field of the form.
        if not (access.admits(headers) or path in self._public or path.startswith(DEEPSTACK_PREFIX)):
            raise key_needed()
