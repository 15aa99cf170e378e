"""Opens an RTSP camera for FFmpeg over a socket of our own.

Left alone, FFmpeg follows any redirect, and waits for ever on a camera that sends reports but no video. PyAV's
remedy for the latter takes the GIL several times for each network packet. So FFmpeg talks to a relay on loopback,
which vets the handshake and puts the camera's own address in it. At PLAY, after which FFmpeg follows no redirect,
the camera's socket takes the place of FFmpeg's own, and video flows with no Python in its way.
Only TLS keeps the relay.
"""

from __future__ import annotations

import os
import re
import select
import socket
import ssl
import stat
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import av
from av.container import InputContainer

from gridsight.core.errors import InputError
from gridsight.media.video.link import Link
from gridsight.media.video.rtsp_messages import RedirectError, read_head, readdressed, vetted_reply
from gridsight.settings.source import Source

_MAX_REDIRECTS = 4


def open_rtsp(source: Source, link: Link, options: dict[str, str]) -> InputContainer:
    options = {**options, "rtsp_transport": "tcp", "protocol_whitelist": "tcp"}
    for _ in range(_MAX_REDIRECTS):
        camera = link.connect(source.host, source.port, source.is_tls)
        relay = _Relay(source, camera, link)
        local = replace(source, scheme="rtsp", host="127.0.0.1", port=relay.port)
        try:
            # No time limit here: FFmpeg must not close its socket while the relay replaces it. The link has one.
            return av.open(local.url(), format="rtsp", container_options=options, metadata_errors="replace")
        except av.FFmpegError:
            if not isinstance(relay.failure, RedirectError):
                if relay.failure:
                    raise relay.failure from None
                raise
        source = _redirected(source, str(relay.failure))
    raise InputError("the camera redirects too often")


def _redirected(source: Source, location: str) -> Source:
    if not re.match(r"rtsps://" if source.is_tls else r"rtsps?://", location, re.IGNORECASE):
        raise InputError(f"the camera redirects to something other than an {source.scheme} URL")
    target = Source.parse(location)
    if target.host == source.host and not target.user:
        return replace(target, user=source.user, password=source.password)
    return target


class _Relay:
    def __init__(self, source: Source, camera: socket.socket, link: Link) -> None:
        self.failure: Exception | None = None
        self._source, self._camera, self._link = source, camera, link
        self._listener = link.own(socket.create_server(("127.0.0.1", 0)))
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._run, name="rtsp-relay", daemon=True).start()

    def _run(self) -> None:
        with self._camera, suppress(OSError):
            ffmpeg, descriptor = self._accept()
            with ffmpeg:
                try:
                    self._serve(ffmpeg, descriptor)
                except (OSError, InputError, RedirectError) as error:
                    self.failure = error

    def _accept(self) -> tuple[socket.socket, int]:
        """FFmpeg's connection, and the descriptor of its end. Other processes are turned away."""
        with self._listener:
            while True:
                connection, peer = self._listener.accept()
                descriptor = _find_descriptor(peer, connection.getsockname())
                if descriptor is not None:
                    return connection, descriptor
                connection.close()

    def _serve(self, ffmpeg: socket.socket, descriptor: int) -> None:
        while True:
            request = read_head(ffmpeg)
            if not request:
                return
            request = readdressed(request, f"rtsp://127.0.0.1:{self.port}", self._source)
            self._camera.sendall(b"\r\n".join([*request, b"", b""]))
            if request[0].startswith(b"PLAY "):
                break
            ffmpeg.sendall(vetted_reply(self._camera, request))
        if isinstance(self._camera, ssl.SSLSocket):
            self._link.incoming = self._link.own(socket.socket(fileno=os.dup(descriptor)))
            _pump(self._camera, ffmpeg)
        else:
            self._camera.setblocking(False)
            os.dup2(self._camera.fileno(), descriptor, inheritable=False)


def _pump(camera: ssl.SSLSocket, ffmpeg: socket.socket) -> None:
    ffmpeg.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    poll = select.poll()
    poll.register(camera, select.POLLIN)
    poll.register(ffmpeg, select.POLLIN)
    while True:
        for descriptor, _ in poll.poll():
            source, target = (camera, ffmpeg) if descriptor == camera.fileno() else (ffmpeg, camera)
            # More than a TLS record holds, so nothing stays behind in the TLS layer, unseen by poll.
            chunk = source.recv(1 << 16)
            if not chunk:
                return
            target.sendall(chunk)


def _find_descriptor(local: object, peer: object) -> int | None:
    """This process's socket with these two ends. FFmpeg's is new, so the search starts from the top."""
    for descriptor in sorted((int(path.name) for path in Path("/proc/self/fd").iterdir()), reverse=True):
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                candidate = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, descriptor)
                try:
                    if candidate.getsockname() == local and candidate.getpeername() == peer:
                        return descriptor
                finally:
                    candidate.detach()
    return None
