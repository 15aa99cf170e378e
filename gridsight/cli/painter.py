"""Draws several results at a time: one thread would draw far slower than a GPU detects."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Callable, NamedTuple, TypeVar

from gridsight.engines.cpu import usable_cores
from gridsight.pipeline.detector import Result

T = TypeVar("T")

# About 7 bytes each while they are drawn.
_MOST_PIXELS = 40_000_000


class _Painting(NamedTuple):
    future: Future[Any]
    keep: Callable[[Any], None]
    pixels: int


class Painter:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(usable_cores(), thread_name_prefix="painter")
        self._under_way: deque[_Painting] = deque()

    def add(self, result: Result, paint: Callable[[Result], T], keep: Callable[[T], None]) -> None:
        """`keep` is given what `paint` made, in order, during this or a later call."""
        pixels = result.frame.width * result.frame.height
        while self._under_way and (self._under_way[0].future.done() or not self._has_room_for(pixels)):
            self._keep_oldest()
        self._under_way.append(_Painting(self._threads.submit(paint, result), keep, pixels))

    def finish(self) -> None:
        while self._under_way:
            self._keep_oldest()

    def _has_room_for(self, pixels: int) -> bool:
        held = sum(painting.pixels for painting in self._under_way)
        return len(self._under_way) <= usable_cores() and held + pixels <= _MOST_PIXELS

    def _keep_oldest(self) -> None:
        future, keep, _ = self._under_way.popleft()
        keep(future.result())
