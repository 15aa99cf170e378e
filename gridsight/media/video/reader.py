"""One attempt at reading a source."""

from __future__ import annotations

import http.client
import socket
import ssl
import time
import urllib.error
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Callable, Generator, Iterator

from gridsight.core.errors import GridsightError, InputError
from gridsight.core.frame import Frame
from gridsight.media.video.backlog import Backlog
from gridsight.media.video.guard import check_source
from gridsight.media.video.link import Link
from gridsight.media.video.picture import Picture, Timing
from gridsight.settings.camera import VideoSettings

if TYPE_CHECKING:
    from av.packet import Packet

    from gridsight.media.video.decoder import Decoder

# Cameras that save bandwidth send a keyframe as seldom as every 20 s.
_UNDECODABLE_SECONDS = 60
# A stream that gave pictures and now gives none has changed its codec, which only a new session tells us.
_BROKEN_SECONDS = 5
_BAD_LOGIN = "the camera refused the login (401); check the user name and password"


class Reader:
    """`open`, `frames` and `close` belong to one thread; any thread may `interrupt`.

    Every failure is a `GridsightError` that holds no secret. `guarded` is for sources that came through the API.
    """

    def __init__(self, settings: VideoSettings, *, gpu: int = 0, guarded: bool = False) -> None:
        self.timing = Timing(live=True)
        self.skipped = 0
        """Pictures that were not decoded, so as to catch up with a live source."""
        self._settings, self._gpu = settings, gpu
        self._source = settings.origin
        self._link = Link(settings, guarded)
        self._cleanup = ExitStack()
        self._decoder: Decoder | None = None
        self._pictures: Iterator[Picture] = iter(())

    @property
    def decoder(self) -> str | None:
        return self._decoder.name if self._decoder else "csi" if self._source.kind == "csi" else None

    def open(self) -> None:
        try:
            if self._link.guarded:
                check_source(self._settings)
            if self._source.kind == "csi":
                from gridsight.media.video.jetson import CsiCamera

                camera = CsiCamera(self._source, self._link)
                self._cleanup.callback(camera.close)
                self._pictures = camera.pictures()
                return
            from gridsight.media.video.decoder import Decoder
            from gridsight.media.video.demuxer import demux

            stream, packets, self.timing = demux(self._source, self._link, self._cleanup)
            self._decoder = decoder = Decoder(stream, self._settings.decoder, self.timing.live, self._gpu)
            self._cleanup.callback(decoder.close)
            self._pictures = (self._decode_live if self.timing.live else self._decode_file)(packets, decoder)
        except Exception as error:
            raise self._explain(error) from None

    def frames(
        self, wanted: Callable[[float], bool] | None = None, first_index: int = 0
    ) -> Generator[Frame, None, None]:
        """`wanted` is asked with each picture's time, before the picture costs a copy. A camera's end is an error."""
        timing = self.timing
        tick, step = float(timing.time_base), round(1 / (timing.rate or 25) / timing.time_base) or 1
        origin, ticks, arrival = None, -step, None
        try:
            for index, (pts, look, keep) in enumerate(self._pictures, first_index):
                if timing.live:
                    arrival = self._link.heard
                    moment = time.time() - (time.monotonic() - arrival)
                else:
                    if pts is not None and (origin is None or pts - origin <= ticks):
                        origin = pts - ticks - step  # the first frame, or a recording that starts its clock again
                    ticks = ticks + step if pts is None or origin is None else pts - origin
                    moment = ticks * tick
                if wanted is None or wanted(moment):
                    yield Frame(keep(), *look, index, moment, arrival)
            if timing.live:
                raise InputError("the camera closed the connection")
        except Exception as error:
            raise self._explain(error) from None

    def interrupt(self) -> None:
        self._link.cut("reading was stopped")

    def close(self) -> None:
        self._pictures = iter(())
        try:
            self._cleanup.close()
        finally:
            self._link.close()

    def _decode_live(self, packets: Iterator[Packet[Any]], decoder: Decoder) -> Iterator[Picture]:
        from av import FFmpegError

        link, backlog = self._link, Backlog(self._link.unread_bytes)
        started, pictured, last_picture = False, False, time.monotonic()
        broken_since: float | None = None
        for packet in packets:
            size = packet.size
            if not size or link.is_cut.is_set():
                return
            link.heard = now = time.monotonic()
            if now - last_picture > _UNDECODABLE_SECONDS + self._settings.timeout:
                raise InputError(f"nothing that the camera sent in {_UNDECODABLE_SECONDS} s could be decoded")
            keyframe = packet.is_keyframe
            started = started or keyframe
            if not started:
                continue
            if backlog.must_skip(size, keyframe):
                self.skipped += 1
                continue
            broken_since, link.is_busy = broken_since or now, True
            try:
                for picture in decoder.decode(packet):
                    pictured, last_picture, broken_since = True, now, None
                    yield picture
            except FFmpegError:
                pass  # lost data: the picture heals at the next keyframe
            if pictured and broken_since and now - broken_since > _BROKEN_SECONDS:
                raise InputError("the video can no longer be decoded; the camera may have changed its codec")
            link.heard = done = time.monotonic()
            link.is_busy = False
            backlog.worked(done - now)

    def _decode_file(self, packets: Iterator[Packet[Any]], decoder: Decoder) -> Iterator[Picture]:
        from av import FFmpegError

        count, damaged, first, last = 0, 0, None, 0
        for packet in packets:
            if self._link.is_cut.is_set():
                return
            if packet.size:
                count += 1
                first, last = packet.pts if first is None else first, max(last, packet.pts or 0)
                try:
                    yield from decoder.decode(packet)
                except FFmpegError:
                    damaged += 1
        try:
            yield from decoder.drain()
        except FFmpegError:
            damaged += 1
        timing = self.timing
        reached = float((last - (first or 0)) * timing.time_base + 2 / (timing.rate or 25))
        if (
            first is not None
            and count != timing.frame_count
            and reached + 1 < (timing.duration or 0) - self._start(first)
        ):
            raise InputError(f"the video breaks off after {reached:.1f} of {timing.duration:.1f} s")
        if damaged or not count:
            raise InputError(f"{damaged} of the video's {count} frames are damaged" if count else "it has no frames")

    def _start(self, first_pts: int) -> float:
        """Without a frame count, the duration is the container's, which some formats count from zero."""
        return 0 if self.timing.frame_count else max(0.0, float(first_pts * self.timing.time_base))

    def _explain(self, error: Exception) -> GridsightError:
        """Libraries' messages quote URLs and what cameras sent, so only their fixed words are passed on."""
        if self._link.failure:
            return InputError(self._link.failure)
        if isinstance(error, GridsightError):
            # A new one: raised again, it would hold the decoder in a cycle until a full garbage collection.
            return type(error)(*error.args)
        if isinstance(error, urllib.error.HTTPError):
            error.close()
            return InputError(_BAD_LOGIN if error.code == 401 else f"the camera answered with status {error.code}")
        if isinstance(error, urllib.error.URLError):
            if not isinstance(error.reason, Exception):
                return InputError("the camera redirects to something other than an HTTP URL")
            error = error.reason
        if isinstance(error, ssl.SSLCertVerificationError):
            return InputError(f"the certificate is not trusted ({error.verify_message}); see the verify_tls setting")
        if isinstance(error, socket.timeout):
            return InputError("the camera does not answer; check its address and power")
        if isinstance(error, http.client.HTTPException):
            return InputError("the camera closed the connection, or does not speak HTTP")
        reason = getattr(error, "strerror", None) or type(error).__name__
        if "401" in reason:
            return InputError(_BAD_LOGIN)
        if "400" in reason or "404" in reason:
            return InputError(f"{reason}; check the stream's path in the URL")
        if self._source.kind == "file" and reason.startswith("Invalid data"):
            return InputError("it is not a video, or it is damaged")
        return InputError(reason)
