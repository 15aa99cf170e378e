"""One destination of a camera's H.264, on a thread of its own."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from typing import Any, Callable, Protocol

from gridsight.media.h264.mux import Packet

log = logging.getLogger(__name__)
_FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 10
_IDLE_SECONDS = 8


class Sink(Protocol):
    def write(self, packet: Packet) -> None:
        """May block, and may raise. The first packet, and the first after `interrupt`, is a key packet."""

    def interrupt(self) -> None:
        """A fault or a long pause has come between two packets."""

    def close(self) -> None: ...


class Outlet:
    """A sink that stalls or fails loses its own packets, holds up nobody, and is tried again for ever."""

    def __init__(self, name: str, sink: Sink, backlog: int) -> None:
        self._name = name
        self._sink = sink
        self._backlog = backlog
        self._packets: deque[Packet | None] = deque()
        """None marks a break in the video."""
        self._changed = threading.Condition()
        self._closing = False
        self._retry_at = self._delay = 0.0
        self._state = "waiting"
        self._error: str | None = None
        self._dropped = 0
        self.needs_key = True
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    @property
    def wanted(self) -> bool:
        """False between a failure and the next try."""
        return time.monotonic() >= self._retry_at

    def offer(self, packet: Packet) -> None:
        with self._changed:
            if len(self._packets) >= self._backlog:
                self._state = "stalled"
                self._drop_all()
            if self.wanted and (packet.key or not self.needs_key):
                self.needs_key = False
                self._packets.append(packet)
                self._changed.notify()

    def restart(self) -> None:
        """What follows comes from another encoder, so it needs a new file or session."""
        with self._changed:
            self._drop_all()
            self._packets.append(None)
            self._changed.notify()

    def status(self) -> dict[str, Any]:
        return {"state": self._state, "dropped": self._dropped, "error": self._error}

    def stop(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _drop_all(self) -> None:
        self._dropped += len(self._packets)
        self._packets.clear()
        self.needs_key = True

    def _run(self) -> None:
        while self._packets or not self._closing:
            with self._changed:
                self._changed.wait_for(lambda: self._packets or self._closing, _IDLE_SECONDS)
                self.needs_key |= not self._packets
                packet = self._packets.popleft() if self._packets else None
            try:
                self._deliver(packet)
            except Exception as error:
                self._fail(error)
        self._quietly(self._sink.close)
        self._state = "ended"

    def _deliver(self, packet: Packet | None) -> None:
        if packet:
            self._sink.write(packet)
            # A full disk takes the first packets of every try, so one success is no recovery yet.
            if self._error and time.monotonic() - self._retry_at > 2:
                log.info("%s works again", self._name)
                self._error, self._delay = None, 0
            self._state = "retrying" if self._error else "live"
        elif self._state != "waiting" and not self._closing:
            self._state = "waiting"
            self._sink.interrupt()

    def _fail(self, error: Exception) -> None:
        reason = getattr(error, "strerror", None) or str(error)
        if reason != self._error:
            log.warning("%s fails, and will be tried again: %s", self._name, reason)
        self._delay = min(2 * self._delay or _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
        with self._changed:
            self._state, self._error, self._retry_at = "retrying", reason, time.monotonic() + self._delay
            self._drop_all()
        self._quietly(self._sink.interrupt)

    def _quietly(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:
            log.debug("%s does not end cleanly: %s", self._name, error)
