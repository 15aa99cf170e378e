"""The service's life: listen, load the models, answer, and stop on a signal or a fault."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from types import FrameType
from typing import NoReturn

import uvicorn

from gridsight.core import heap
from gridsight.core.errors import GridsightError
from gridsight.service.access import Access
from gridsight.service.app import make_app
from gridsight.service.clock import watch_clock
from gridsight.service.connection import IDLE_SECONDS, Connection
from gridsight.service.state import Service
from gridsight.service.watchdog import Watchdog
from gridsight.settings.service import ServiceSettings

log = logging.getLogger(__name__)

# After a signal: the time for accepted requests, and the time by which the process has ended.
_DRAIN_SECONDS, _EXIT_SECONDS = 3, 4.0
_LOAD_GRACE_SECONDS = 0.5
# After a fault: the time for which probes and new requests are told of it.
_UNREADY_SECONDS = 1
_TICKS_IN_TEN_SECONDS = 100


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            make_app(service),
            loop="uvloop",
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=service.settings.access_log,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        super().__init__(config)
        logging.getLogger("uvicorn.access").setLevel(logging.INFO)
        self.service = service
        self.failure: Exception | None = None
        self.exit_by = float("inf")
        self._watchdog = Watchdog(service.settings.hang_timeout)

    async def on_tick(self, counter: int) -> bool:
        # Not before: building an engine may hold the interpreter lock for minutes.
        if self.service.is_ready and (fault := self._watchdog.look()):
            log.error("%s; exiting, for a supervisor to start gridsight again", fault)
            self.service.fault = fault
            asyncio.get_running_loop().call_later(_UNREADY_SECONDS, self.stop)
        if counter % _TICKS_IN_TEN_SECONDS == 0:
            self.service.return_memory()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Cameras, tracks and recordings end while requests finish: there is no time for one after the other.
        if self.service.is_ready:
            threading.Thread(target=self.service.cameras.stop, name="stopper", daemon=True).start()
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, it does not raise the signal again afterwards, which would set the exit code."""
        self.stop()

    def stop(self) -> None:
        self.exit_by = min(self.exit_by, time.monotonic() + _EXIT_SECONDS)
        self.service.stopping.set()
        self.should_exit = True

    def load(self) -> None:
        try:
            self.service.load()
        except Exception as error:
            self.failure = error
            self.stop()


def serve(settings: ServiceSettings) -> NoReturn:
    """Ends the process after SIGTERM or SIGINT. Raises what kept a model from loading."""
    heap.use_two_heaps()
    watch_clock()
    with _listen(settings.host, settings.port) as listener:
        address, port = listener.getsockname()[:2]
        server = _Server(Service(settings, Access(settings, address)))
        for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn handles them only while it runs
            signal.signal(number, server.handle_exit)
        log.info("listening on http://%s:%d", f"[{address}]" if ":" in address else address, port)
        loader = threading.Thread(target=server.load, name="loader", daemon=True)
        # Full collections would walk all that the libraries have made, and hold up requests.
        gc.freeze()
        loader.start()
        server.run([listener])

    loader.join(_LOAD_GRACE_SECONDS)
    if loader.is_alive():
        _exit_now()
    closer = threading.Thread(target=server.service.close, name="closer", daemon=True)
    closer.start()
    closer.join(min(server.exit_by - time.monotonic(), _EXIT_SECONDS))
    if server.service.fault:
        _exit_now(1)
    if server.failure:
        raise server.failure
    _exit_now(finished=not closer.is_alive())


def _exit_now(code: int = 0, finished: bool = False) -> NoReturn:
    """A normal exit takes seconds on a busy board, and PyCUDA would abort in it during a build. Caches are atomic."""
    log.info("stopped" if finished else "stopped, leaving a load or a batch unfinished")
    sys.stdout.flush()
    os._exit(code)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host.strip("[]"), port), family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        raise GridsightError(f"cannot listen on {host}:{port} ({error}); choose another --host or --port") from None
