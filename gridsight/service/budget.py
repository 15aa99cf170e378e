"""The bound on the memory that requests hold. All of it runs on the event loop."""

from __future__ import annotations

import asyncio
import time
from typing import Any, Awaitable, Callable

from starlette.requests import ClientDisconnect

from gridsight.core.errors import BusyError

_BUSY = "the service holds as much work as the setting max_queued_mb allows; send the request again shortly"
_CROWDED = "as many uploads are under way as the limit on open files allows; send the request again shortly"
_BEHIND = "more work waits than the models can do in {:g} s; send the request again shortly"
# Pictures leave the rest to bodies, so that a burst queues up compressed instead of being refused.
_PART_FOR_WORK = 0.75
# The pace is averaged over this many pieces of work, even at the start, when the first is slow by itself.
# A queue of fewer is never too long.
_RECENT = 32


class Budget:
    """A body gets its bytes at once or is refused. Work, such as a decoded picture, waits its turn for them.

    Work that would have to wait for over `patience` seconds, at the recent pace, is refused at once.
    So that every legal request can run, a lone body and one piece of work at a time may pass the limit.
    """

    def __init__(self, limit: int, most_shares: int, patience: float = 10) -> None:
        self.limit, self.most_shares, self.patience = limit, most_shares, patience
        self.used = self._shares = 0
        self._working = 0
        self._seconds_each = self._last_progress = 0.0
        self._waiting: dict[Share, tuple[int, asyncio.Future[None]]] = {}

    def share(self) -> Share:
        return Share(self)

    def _has_room_for_work(self, size: int) -> bool:
        return not self._working or self.used + size <= self.limit * _PART_FOR_WORK

    def _is_far_behind(self) -> bool:
        ahead = self._working + len(self._waiting)
        return ahead >= _RECENT and ahead * self._seconds_each > self.patience

    def _start(self, share: Share, size: int) -> None:
        if not self._working:
            self._last_progress = time.monotonic()
        self.used += size
        self._working += 1
        share.held += size
        share.working = True

    def _finish(self) -> None:
        now = time.monotonic()
        self._working -= 1
        self._seconds_each += (now - self._last_progress - self._seconds_each) / _RECENT
        self._last_progress = now

    def _start_waiting_work(self) -> None:
        while self._waiting:
            share, (size, turn) = next(iter(self._waiting.items()))
            if not self._has_room_for_work(size):
                return
            del self._waiting[share]
            self._start(share, size)
            turn.set_result(None)


class Share:
    """What one request holds, until its `with` block ends."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.held = 0
        self.working = False

    def check(self, size: int) -> None:
        budget = self._budget
        if budget.used + size > budget.limit and budget.used > self.held:
            raise BusyError(_BUSY)

    def take(self, size: int) -> None:
        self.check(size)
        self._budget.used += size
        self.held += size

    async def wait_for(self, size: int, disconnected: Callable[[], Awaitable[Any]]) -> None:
        """Once for a request. `disconnected` returns when the client has gone."""
        budget = self._budget
        if budget._is_far_behind():
            raise BusyError(_BEHIND.format(budget.patience))
        if not budget._waiting and budget._has_room_for_work(size):
            budget._start(self, size)
            return
        turn = asyncio.get_running_loop().create_future()
        budget._waiting[self] = size, turn
        gone = asyncio.ensure_future(disconnected())
        try:
            await asyncio.wait([turn, gone], timeout=budget.patience, return_when=asyncio.FIRST_COMPLETED)
            if gone.done():
                raise ClientDisconnect
            if not turn.done():
                raise BusyError(_BUSY)
        finally:
            gone.cancel()

    def __enter__(self) -> Share:
        if self._budget._shares >= self._budget.most_shares:
            raise BusyError(_CROWDED)
        self._budget._shares += 1
        return self

    def __exit__(self, *exception: object) -> None:
        budget = self._budget
        budget._waiting.pop(self, None)
        budget._shares -= 1
        budget.used -= self.held
        if self.working:
            budget._finish()
        budget._start_waiting_work()
