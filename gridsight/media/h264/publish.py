"""Publishing to an RTSP server."""

from __future__ import annotations

import fcntl
import multiprocessing
import os
import subprocess
import sys
from contextlib import suppress
from typing import Any

from gridsight.media.h264 import mux


class Publisher:
    """Talks to the server from a child process.

    PyAV holds the interpreter lock while it connects and hangs up, so in this process a silent server would stop
    every camera and request for seconds.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._child: subprocess.Popen[bytes] | None = None

    def write(self, packet: mux.Packet) -> None:
        """Connects if need be. Raises OSError, with no password in it."""
        if self._child is None:
            self._start_child()
        self._ask(tuple(packet))

    def interrupt(self) -> None:
        if self._child:
            with suppress(OSError):
                self._ask(None)

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child.wait()
            self._link.close()
            self._lifeline.close()
            self._child = None

    def _start_child(self) -> None:
        self._link, theirs = multiprocessing.Pipe()
        held, self._lifeline = multiprocessing.Pipe(duplex=False)
        with theirs, held:
            command = [sys.executable, mux.__file__, str(theirs.fileno())]
            self._child = subprocess.Popen(command, stdin=held.fileno(), pass_fds=[theirs.fileno()])
            # However this process ends, the lifeline closes. SIGIO then ends the child, even while it waits in FFmpeg.
            fcntl.fcntl(held, fcntl.F_SETOWN, self._child.pid)
            fcntl.fcntl(held, fcntl.F_SETFL, os.O_ASYNC)
        self._link.send(self._url)  # not as an argument, which `ps` would show

    def _ask(self, message: Any) -> None:
        try:
            self._link.send(message)
            if not self._link.poll(3 * mux.NETWORK_SECONDS):
                raise TimeoutError
            failure = self._link.recv()
        except (EOFError, OSError):
            self.close()
            raise OSError("the server does not answer") from None
        if failure:
            raise OSError(failure)
