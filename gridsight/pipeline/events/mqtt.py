"""An event as an MQTT message of QoS 1. The database is the only queue: a client lives for one connection."""

from __future__ import annotations

import logging
import re
import secrets
import select
import ssl
import time
from typing import Any

import orjson
from paho.mqtt.client import Client, MQTTv5, MQTTv311
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from gridsight.pipeline.events.sender import DeliveryError, tls_context
from gridsight.settings.events import ReceiverSettings

log = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 30
# The most that a PUBLISH adds to its topic and payload: a fixed header, the topic's length, an id and no properties.
_FRAMING_BYTES = 5 + 2 + 2 + 1


def topic_of(prefix: str, event: dict[str, Any]) -> str:
    """A name is one level, whatever it holds."""
    levels = [event[key] for key in ("camera", "kind", "zone", "line") if key in event]
    return "/".join([prefix, *(re.sub(r"[%+#/]", lambda match: f"%{ord(match[0]):02X}", each) for each in levels)])


class Mqtt:
    def __init__(self, settings: ReceiverSettings) -> None:
        self._settings = settings
        self._client: Client | None = None
        self._answer: ReasonCode | None = None
        self._farewell: ReasonCode | None = None
        self._limits: Any = None
        """The broker's, from its CONNACK. paho leaves it to us to keep them."""
        self._keep_alive = _KEEP_ALIVE_SECONDS
        self._told_of_snapshots = False

    def send(self, event: dict[str, Any], payload: bytes) -> None:
        client, topic = self._connected(), topic_of(self._settings.topic, event)
        self._answer = None
        payload = self._fitting(topic, event, payload)
        client.publish(topic, payload, qos=1)
        self._await_answer(client, f"the event of {len(payload)} bytes" if "snapshot_base64" in event else "the event")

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
        client.on_connect, client.on_publish, client.on_disconnect = self._on_connect, self._on_answer, self._on_end
        client.connect_timeout = settings.timeout
        if address.user or address.password:
            client.username_pw_set(address.user, address.password or None)
        if settings.is_tls:
            client.tls_set_context(tls_context(settings))
        self._answer = self._farewell = None
        client.connect(address.host, address.port, self._keep_alive)
        self._await_answer(client, "the connection")
        if getattr(self._limits, "MaximumQoS", 1) == 0:
            raise DeliveryError("the broker allows only QoS 0, which acknowledges nothing; allow it QoS 1")
        if 0 < getattr(self._limits, "ServerKeepAlive", 0) < self._keep_alive:
            # paho 2.1 ignores it, and cannot change that of an open connection.
            self._keep_alive = self._limits.ServerKeepAlive
            self.close()
            return self._connected()
        return client

    def _fitting(self, topic: str, event: dict[str, Any], payload: bytes) -> bytes:
        """One large snapshot must not hold up all later events for ever."""
        limit = getattr(self._limits, "MaximumPacketSize", float("inf"))
        room = limit - _FRAMING_BYTES - len(topic.encode())
        if len(payload) > room:
            payload = orjson.dumps({key: value for key, value in event.items() if key != "snapshot_base64"})
            if len(payload) > room:
                raise DeliveryError(f"the event is over the broker's limit of {limit} bytes a packet; raise that")
            if not self._told_of_snapshots:
                name = self._settings.name
                log.warning("events: the receiver %s takes %d bytes, so larger snapshots are left out", name, limit)
            self._told_of_snapshots = True
        return payload

    def _on_connect(self, client: Client, userdata: Any, flags: Any, reason: ReasonCode, properties: Any) -> None:
        self._answer, self._limits = reason, properties

    def _on_end(self, client: Client, userdata: Any, flags: Any, reason: ReasonCode, properties: Any) -> None:
        self._farewell = reason if flags.is_disconnect_packet_from_server and reason.is_failure else None

    def _on_answer(self, client: Client, userdata: Any, subject: Any, reason: ReasonCode, properties: Any) -> None:
        self._answer = reason

    def _await_answer(self, client: Client, subject: str) -> None:
        deadline = time.monotonic() + self._settings.timeout
        while self._answer is None:
            if time.monotonic() > deadline:
                raise DeliveryError("no answer in time")
            self._turn(client, 0.1, f" before an answer to {subject}")
        if self._answer.is_failure:
            hint = "; set mqtt_version: 3.1.1" if self._answer == "Unsupported protocol version" else ""
            raise DeliveryError(f"the broker refuses {subject}: {self._answer}{hint}")

    def _turn(self, client: Client, seconds: float, when: str = "") -> None:
        """In place of `Client.loop`, whose `select` fails in a process with over 1024 descriptors."""
        connection = client.socket()
        if connection is None:
            raise DeliveryError(f"the connection was closed{when}{f': {self._farewell}' if self._farewell else ''}")
        if not (isinstance(connection, ssl.SSLSocket) and connection.pending()):
            poller = select.poll()
            poller.register(connection, select.POLLIN | (select.POLLOUT if client.want_write() else 0))
            poller.poll(1000 * seconds)
        try:
            _ = client.loop_read() or client.loop_write() or client.loop_misc()
        except (ValueError, KeyError):  # paho 2.1, on a reason code that the standard does not allow there
            raise DeliveryError(f"the broker broke the protocol{when}") from None
