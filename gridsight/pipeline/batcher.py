"""Gathers the work of uploads and cameras into batches."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict, deque
from concurrent.futures import Future
from typing import Callable, Hashable, NamedTuple

from gridsight.core.detections import Detections
from gridsight.core.errors import BusyError
from gridsight.core.job import Job
from gridsight.engines.model import Model


class _Waiting(NamedTuple):
    job: Job
    future: Future[Detections]


class Batcher:
    """A thread per lane takes whatever is waiting, so a lone job waits for nothing and load makes batches.

    Sources take turns. Callers bound what they queue: a camera by its slot, uploads by their bytes.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.on_batch: Callable[[int, float], None] | None = None
        """Told each batch's size and seconds."""
        self._queues: OrderedDict[Hashable, deque[_Waiting]] = OrderedDict()
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._threads = [
            threading.Thread(target=self._work, name=f"batcher-{lane}", daemon=True) for lane in range(model.lane_count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Job, slot: Hashable = None) -> Future[Detections]:
        """Jobs without a slot share one queue. A slot holds one job: a newer one cancels it and takes its turn.

        Futures complete on the lanes' threads, and not always in order.
        """
        waiting = _Waiting(job, Future())
        with self._changed:
            if self._closed:
                raise BusyError("the service is shutting down")
            queue = self._queues.setdefault(slot, deque())
            stale = queue.pop() if slot is not None and queue else None
            queue.append(waiting)
            self._changed.notify()
        if stale:
            stale.future.cancel()
        return waiting.future

    def close(self) -> None:
        """Finishes the accepted work. The model stays open."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while self._wait_for_work():
            self._run(self._take_batch())

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queues or self._closed)
            return bool(self._queues)

    def _take_batch(self) -> list[_Waiting]:
        batch: list[_Waiting] = []
        with self._changed:
            while self._queues and len(batch) < self.model.max_batch:
                slot, queue = self._queues.popitem(last=False)
                waiting = queue.popleft()
                if queue:
                    self._queues[slot] = queue
                if waiting.future.set_running_or_notify_cancel():
                    batch.append(waiting)
        return batch

    def _run(self, batch: list[_Waiting]) -> None:
        if not batch:
            return
        started = time.perf_counter()
        try:
            results = self.model.detect([waiting.job for waiting in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0].future.set_exception(error)
            else:
                for waiting in batch:  # one by one, so that a bad input fails alone
                    self._run([waiting])
            return
        if self.on_batch:
            self.on_batch(len(batch), time.perf_counter() - started)
        for waiting, detections in zip(batch, results):
            waiting.future.set_result(detections)
