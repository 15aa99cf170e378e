"""One receiver's thread: it sends the oldest event that has not been acknowledged, until it is."""

from __future__ import annotations

import base64
import logging
import sqlite3
import threading
import time
from typing import Any

import orjson

from gridsight.pipeline.events.sender import DeliveryError, Sender
from gridsight.pipeline.events.store import Store
from gridsight.settings.events import ReceiverSettings

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS, _IDLE_SECONDS = 0.25, 15.0, 1
_READ_AT_ONCE = 50


class Receiver:
    def __init__(self, settings: ReceiverSettings, store: Store) -> None:
        self._settings, self._store = settings, store
        self._sender = _sender_for(settings)
        self._delivered = self._failures = 0
        self._error: str | None = None
        self._delay = _FIRST_RETRY_SECONDS
        self._news, self._stopping, self._abandoned = threading.Event(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"receiver {settings.name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._news.set()

    def stop(self) -> None:
        """It goes on until it has sent all, or fails."""
        self._stopping.set()
        self.wake()

    def join(self, deadline: float) -> None:
        """`deadline` is by `time.monotonic`. What is left then goes out after the next start."""
        self._thread.join(deadline - time.monotonic())
        self._abandoned.set()

    def status(self) -> dict[str, Any]:
        store, cursor = self._store, self._store.cursors.get(self._settings.name)
        return {
            "name": self._settings.name,
            "protocol": "mqtt" if self._settings.is_mqtt else "webhook",
            "state": "retrying" if self._error else "ok",
            "error": self._error,
            "behind": max(0, store.newest - max(cursor.sequence, store.oldest - 1)) if cursor else 0,
            "delivered": self._delivered,
            "failures": self._failures,
            "lost": cursor.lost if cursor else 0,
        }

    def _run(self) -> None:
        while not self._abandoned.is_set():
            self._news.clear()
            is_last = self._stopping.is_set()
            try:
                if self._send_some():
                    continue
                if is_last:
                    break
                self._sender.idle()
                self._succeed()
                self._news.wait(_IDLE_SECONDS)
            except Exception as fault:
                self._sender.close()
                self._fail(_explain(fault))
                if self._stopping.wait(self._delay):
                    break
                self._delay = min(2 * self._delay, _LONGEST_RETRY_SECONDS)
        self._sender.close()

    def _send_some(self) -> bool:
        """Returns whether there was anything to do."""
        cursor, newest = self._store.cursors.get(self._settings.name), self._store.newest
        if cursor is None or cursor.sequence >= newest:
            return False
        events = self._store.pending(self._settings, cursor.sequence, newest, _READ_AT_ONCE)
        for event in events:
            if self._abandoned.is_set() or event["sequence"] < self._store.oldest:
                return True
            if self._settings.attach_snapshot and (jpeg := self._store.snapshot(event["id"])):
                event["snapshot_base64"] = base64.b64encode(jpeg).decode()
            self._sender.send(event, orjson.dumps(event))
            cursor.sequence = event["sequence"]
            self._delivered += 1
            self._succeed()
        if len(events) < _READ_AT_ONCE:
            cursor.sequence = newest  # past those that it does not want
        return True

    def _succeed(self) -> None:
        if self._error:
            log.info("events: the receiver %s is back", self._settings.name)
        self._error, self._delay = None, _FIRST_RETRY_SECONDS

    def _fail(self, error: str) -> None:
        if error != self._error:
            log.warning("events: the receiver %s failed, and will be tried again: %s", self._settings.name, error)
        self._error = error
        self._failures += 1


def _sender_for(settings: ReceiverSettings) -> Sender:
    from gridsight.pipeline.events.mqtt import Mqtt
    from gridsight.pipeline.events.webhook import Webhook

    return Mqtt(settings) if settings.is_mqtt else Webhook(settings)


def _explain(fault: Exception) -> str:
    """Other messages may quote the URL, a header, or a reply that echoes them."""
    if isinstance(fault, DeliveryError):
        return str(fault)
    if isinstance(fault, sqlite3.Error):
        return f"the database cannot be read ({fault})"
    if isinstance(fault, OSError):
        return fault.strerror or ("no answer in time" if "timed out" in str(fault) else "the connection was closed")
    return f"the exchange failed ({type(fault).__name__}); is it the right port and protocol?"
