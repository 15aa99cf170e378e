"""What MQTT and webhooks have in common."""

from __future__ import annotations

import ssl
from typing import Any, Protocol

from gridsight.core.errors import GridsightError
from gridsight.settings.events import ReceiverSettings


class DeliveryError(GridsightError):
    """Its message holds no secret, and no text of the receiver's."""


class Sender(Protocol):
    def send(self, event: dict[str, Any], payload: bytes) -> None:
        """Returns only once the other side has accepted it."""

    def idle(self) -> None:
        """Called every second while there is nothing to send."""

    def close(self) -> None:
        """The next call connects again."""


def tls_context(settings: ReceiverSettings) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if not settings.verify_tls:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
