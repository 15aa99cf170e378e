"""Pools for a process that runs for months."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor


def full_pool(size: int, name: str) -> ThreadPoolExecutor:
    """With all its threads. Else the last would start in some rare burst, which looks like a leak and can fail."""
    pool, all_started = ThreadPoolExecutor(size, name), threading.Barrier(size)
    for _ in range(size):
        pool.submit(all_started.wait)
    return pool
