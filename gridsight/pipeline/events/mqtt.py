"""An event as an MQTT message of QoS 1. The database is the only queue: a client lives for one connection."""

from __future__ import annotations

import re
import secrets
import select
import ssl
import time
from typing import Any

from paho.mqtt.client import Client, MQTTv5, MQTTv311
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from gridsight.pipeline.events.sender import DeliveryError, tls_context
from gridsight.settings.events import ReceiverSettings

_KEEP_ALIVE_SECONDS = 30


def topic_of(prefix: str, event: dict[str, Any]) -> str:
    """A name is one level, whatever it holds."""
    levels = [event[key] for key in ("camera", "kind", "zone", "line") if key in event]
    return "/".join([prefix, *(re.sub(r"[%+#/]", lambda match: f"%{ord(match[0]):02X}", each) for each in levels)])


class Mqtt:
    def __init__(self, settings: ReceiverSettings) -> None:
        self._settings = settings
        self._client: Client | None = None
        self._answer: ReasonCode | None = None

    def send(self, event: dict[str, Any], payload: bytes) -> None:
        client = self._connected()
        self._answer = None
        client.publish(topic_of(self._settings.topic, event), payload, qos=1)
        self._await_answer(client, "the event")

    def idle(self) -> None:
        self._turn(self._connected(), 0)

    def close(self) -> None:
        client, self._client = self._client, None
        if client:
            client.disconnect()
            if connection := client.socket():
                connection.close()

    def _connected(self) -> Client:
        if self._client:
            return self._client
        settings, address = self._settings, self._settings.address
        client = self._client = Client(
            CallbackAPIVersion.VERSION2,
            f"gridsight{secrets.token_hex(7)}",
            # Only version 5 can say no: under 3.1.1, a broker acknowledges what its access list discards.
            protocol=MQTTv5 if settings.mqtt_version == "5" else MQTTv311,
            reconnect_on_failure=False,
        )
        client.on_connect = client.on_publish = self._on_answer
        client.connect_timeout = settings.timeout
        if address.user or address.password:
            client.username_pw_set(address.user, address.password or None)
        if settings.is_tls:
            client.tls_set_context(tls_context(settings))
        self._answer = None
        client.connect(address.host, address.port, _KEEP_ALIVE_SECONDS)
        self._await_answer(client, "the connection")
        return client

    def _on_answer(self, client: Client, userdata: Any, subject: Any, reason: ReasonCode, properties: Any) -> None:
        self._answer = reason

    def _await_answer(self, client: Client, subject: str) -> None:
        deadline = time.monotonic() + self._settings.timeout
        while self._answer is None:
            if time.monotonic() > deadline:
                raise DeliveryError("no answer in time")
            self._turn(client, 0.1)
        if self._answer.is_failure:
            hint = "; set mqtt_version: 3.1.1" if self._answer == "Unsupported protocol version" else ""
            raise DeliveryError(f"the broker refuses {subject}: {self._answer}{hint}")

    def _turn(self, client: Client, seconds: float) -> None:
        """In place of `Client.loop`, whose `select` fails in a process with over 1024 descriptors."""
        connection = client.socket()
        if connection is None:
            raise DeliveryError("the connection was closed")
        if not (isinstance(connection, ssl.SSLSocket) and connection.pending()):
            poller = select.poll()
            poller.register(connection, select.POLLIN | (select.POLLOUT if client.want_write() else 0))
            poller.poll(1000 * seconds)
        _ = client.loop_read() or client.loop_write() or client.loop_misc()
