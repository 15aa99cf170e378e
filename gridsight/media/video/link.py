"""The sockets of one connection attempt. Owning them is what lets us guard, time and interrupt FFmpeg's reads."""

from __future__ import annotations

import fcntl
import ipaddress
import socket
import ssl
import sys
import termios
import threading
import time
from contextlib import suppress

from gridsight.core.errors import InputError
from gridsight.media.video.guard import check_address
from gridsight.settings.camera import VideoSettings

# For the camera's TCP to answer, however long its video may take. Each of TCP's own retries waits twice as long as the
# last, so after a longer outage a new connection is quicker.
_ANSWER_SECONDS = 7


class Link:
    """Cuts its sockets when told to, or when `heard` has not been renewed in time."""

    def __init__(self, settings: VideoSettings, guarded: bool) -> None:
        self.settings, self.guarded = settings, guarded
        self.heard = time.monotonic()
        self.is_busy = False
        """Set while a packet is worked on. That is no silence of the camera's, and a decoder may start slowly."""
        self.failure: str | None = None
        """Why it was cut, which says more than the error of the read that this broke."""
        self.incoming: socket.socket | None = None
        """Where unread video waits."""
        self._lock = threading.Lock()
        self.is_cut = threading.Event()
        self._sockets: list[socket.socket] = []
        self._released = False
        self._watchdog: threading.Thread | None = None

    def connect(self, host: str, port: int, tls: bool) -> socket.socket:
        """The address that the guard has passed is the one connected to: the name is not resolved twice."""
        if self._watchdog is None:
            self._watchdog = threading.Thread(target=self._watch, name="video-watchdog", daemon=True)
            self._watchdog.start()
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        if self.guarded:
            for *_, address in addresses:
                check_address(str(address[0]))
        for remaining, (family, *_, address) in zip(range(len(addresses), 0, -1), addresses):
            try:
                with socket.socket(family) as connection:
                    self.own(connection.dup())
                    connection.settimeout(min(self.settings.timeout, _ANSWER_SECONDS) / remaining)
                    connection.connect(address)
                    _end_when_unanswered(connection)
                    connection.settimeout(None)
                    self.incoming = self._sockets[-1]
                    if tls:
                        return self._tls(str(address[0])).wrap_socket(connection, server_hostname=host)
                    return connection.dup()
            except OSError:
                if remaining == 1:
                    raise
        raise InputError("the camera's name has no address")

    def own(self, connection: socket.socket) -> socket.socket:
        with self._lock:
            self._sockets.append(connection)
            if self.is_cut.is_set():
                raise ConnectionAbortedError
        return connection

    def unread_bytes(self) -> int:
        if self.incoming is None:
            return 0
        return int.from_bytes(fcntl.ioctl(self.incoming, termios.FIONREAD, bytes(4)), sys.byteorder)

    def cut(self, failure: str | None = None) -> None:
        """From any thread. Blocked reads return."""
        with self._lock:
            if not self.is_cut.is_set():
                self.failure = failure
                self.is_cut.set()
            for connection in self._sockets:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cut()
        self.release()

    def release(self) -> None:
        """Closes the sockets and ends the watch, as for a URL that FFmpeg turns out to read by itself."""
        with self._lock:
            self.incoming, self._released = None, True
            while self._sockets:
                self._sockets.pop().close()

    def silence(self) -> str:
        return f"the camera sent no video for {self.settings.timeout:g} s"

    def _watch(self) -> None:
        while not self.is_cut.wait(self._seconds_left()) and not self._released:
            if self._seconds_left() <= 0:
                self.cut(self.silence())

    def _seconds_left(self) -> float:
        return self.settings.timeout - (0 if self.is_busy else time.monotonic() - self.heard)

    def _tls(self, address: str) -> ssl.SSLContext:
        verify = self.settings.verify_tls
        if verify or (verify is None and ipaddress.ip_address(address.partition("%")[0]).is_global):
            return ssl.create_default_context()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def _end_when_unanswered(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _ANSWER_SECONDS)
