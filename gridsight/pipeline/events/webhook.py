"""An event as an HTTP POST. Redirects are not followed, as the secrets would go with them."""

from __future__ import annotations

import base64
import http.client
from typing import Any

from gridsight.pipeline.events.sender import DeliveryError, tls_context
from gridsight.settings.events import ReceiverSettings

_LONGEST_REPLY = 64 << 10


class Webhook:
    def __init__(self, settings: ReceiverSettings) -> None:
        address = settings.address
        self._path = f"/{address.path[1:] if address.path.startswith('/') else address.path}"
        self._headers = {"Content-Type": "application/json", "User-Agent": "gridsight"}
        if address.user or address.password:
            login = base64.b64encode(f"{address.user}:{address.password}".encode()).decode()
            self._headers["Authorization"] = f"Basic {login}"
        self._headers.update({name.title(): value.get_secret_value() for name, value in settings.headers.items()})
        # Not `requests`, whose errors and warnings quote the URL.
        self._connection = (
            http.client.HTTPSConnection(
                address.host, address.port, timeout=settings.timeout, context=tls_context(settings)
            )
            if settings.is_tls
            else http.client.HTTPConnection(address.host, address.port, timeout=settings.timeout)
        )

    def send(self, event: dict[str, Any], payload: bytes) -> None:
        self._connection.request("POST", self._path, payload, {**self._headers, "Idempotency-Key": event["id"]})
        with self._connection.getresponse() as reply:
            if not 200 <= reply.status < 300:
                raise DeliveryError(f"it answers {reply.status} {http.client.responses.get(reply.status, '')}".strip())
            # The status is the acknowledgement. The body is read only so that the connection can serve again.
            try:
                reply.read(_LONGEST_REPLY)
                if not reply.isclosed():
                    self.close()
            except (OSError, http.client.HTTPException):
                self.close()

    def idle(self) -> None:
        self.close()  # or the server would, unseen, and the next event would fail

    def close(self) -> None:
        self._connection.close()
