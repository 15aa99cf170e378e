"""`open_video`: frames for a plain `for` loop."""

from __future__ import annotations

import os
import threading
import weakref
from fractions import Fraction
from typing import Any, Generator

from gridsight.core.errors import GridsightError, InputError
from gridsight.core.frame import Frame
from gridsight.media.video.feed import Feed
from gridsight.media.video.reader import Reader
from gridsight.settings.camera import VideoSettings


def open_video(source: str | os.PathLike[str], *, gpu: int = 0, **options: Any) -> Video:
    """Every frame of a file, or the newest frames of a camera, which is reconnected whenever it is lost.

    A source that cannot be opened now raises `InputError`. `options`: `decoder`, `transport`, `timeout`, `verify_tls`.
    """
    return Video(VideoSettings.parse({**options, "source": os.fspath(source)}, "open_video"), gpu)


class _Newest:
    """Holds one frame."""

    def __init__(self) -> None:
        self.dropped = 0
        self._frame: Frame | None = None
        self._closed = False
        self._changed = threading.Condition()

    def put(self, frame: Frame) -> None:
        with self._changed:
            self.dropped += self._frame is not None
            self._frame = frame
            self._changed.notify()

    def frames(self) -> Generator[Frame, None, None]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._frame or self._closed)
                frame, self._frame = self._frame, None
            if frame is None or self._closed:
                return
            yield frame

    def close(self) -> None:
        with self._changed:
            self._closed, self._frame = True, None
            self._changed.notify_all()


class Video:
    """An iterator of frames. It closes at its end, by `close` or `with`, or when nothing refers to it."""

    def __init__(self, settings: VideoSettings, gpu: int = 0) -> None:
        self.name = str(settings.origin)
        """The source without its secrets."""
        self._reader = reader = Reader(settings, gpu=gpu)
        try:
            reader.open()
        except GridsightError as error:
            reader.close()
            raise self._named(error) from None
        self.live = reader.timing.live
        self.rate: Fraction | None = reader.timing.rate
        """Frames a second, on average. This, the count and the duration are known only of files, and not of all."""
        self.frame_count: int | None = reader.timing.frame_count
        self.duration: float | None = reader.timing.duration
        self.time_base: Fraction = reader.timing.time_base
        """A file's `frame.time` is a whole multiple of this."""
        self._newest = _Newest()
        self._feed = Feed(settings, self._newest.put, name=self.name, gpu=gpu) if self.live else None
        self._finish: weakref.finalize[..., Video]
        if self._feed:
            self._feed.start(reader)
            self._frames = self._newest.frames()
            self._finish = weakref.finalize(self, _stop, self._feed, self._newest)
        else:
            self._frames = reader.frames()
            self._finish = weakref.finalize(self, reader.close)

    @property
    def decoder(self) -> str | None:
        """`software`, `nvdec`, `jetson-nvmm`, `jetson-copy` or `csi`. It is settled by the first frame."""
        return (self._feed or self._reader).decoder

    @property
    def dropped(self) -> int:
        """Frames of a live source that gave way to newer ones."""
        return self._newest.dropped + self._feed.skipped if self._feed else 0

    def __iter__(self) -> Video:
        return self

    def __next__(self) -> Frame:
        if not self._finish.alive:
            raise StopIteration
        try:
            return next(self._frames)
        except StopIteration:
            self.close()
            raise
        except GridsightError as error:
            self.close()
            raise self._named(error) from None

    def close(self) -> None:
        """A live source may be closed from any thread, which ends the loop over it."""
        self._finish()

    def __enter__(self) -> Video:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _named(self, error: GridsightError) -> GridsightError:
        return InputError(f"{self.name}: {error}") if isinstance(error, InputError) else error


def _stop(feed: Feed, newest: _Newest) -> None:
    feed.stop()
    newest.close()
    feed.join()
