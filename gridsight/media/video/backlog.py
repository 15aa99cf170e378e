"""Keeps a decoder that is too slow for its camera from falling ever further behind."""

from __future__ import annotations

from typing import Callable

_LOOK_EVERY_SECONDS = 0.05
_MAX_LAG_SECONDS = 0.3
# One slow picture, as when a decoder starts, is soon made up for.
_MAX_SECONDS_A_PICTURE = 0.1
# Of one RTP packet. Its header waits in the socket too, and may outweigh a picture of a still scene.
_HEADER_BYTES, _PAYLOAD_BYTES = 16, 1400


class Backlog:
    """Notes how many bytes wait in the socket, and times the work until they are used up. No camera clock is used."""

    def __init__(self, unread_bytes: Callable[[], int]) -> None:
        self._unread_bytes = unread_bytes
        self._waiting = 0
        self._work = 0.0
        self._skipping = False

    def worked(self, seconds: float) -> None:
        self._work += min(seconds, _MAX_SECONDS_A_PICTURE)

    def must_skip(self, size: int, keyframe: bool) -> bool:
        """Once behind, all that waits is skipped, and on to a keyframe, where decoding can start again."""
        self._waiting -= size + _HEADER_BYTES * (1 + size // _PAYLOAD_BYTES)
        if self._skipping:
            self._skipping = self._waiting > 0 or not keyframe
        elif self._work > (_MAX_LAG_SECONDS if self._waiting > 0 else _LOOK_EVERY_SECONDS):
            self._skipping = self._waiting > 0
            self._waiting, self._work = self._unread_bytes(), 0.0
        return self._skipping
