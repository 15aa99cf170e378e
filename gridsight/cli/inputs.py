"""What `gridsight detect` reads: photos, folders, videos, cameras, URLs and standard input."""

from __future__ import annotations

import os
import re
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Callable, Sequence
from urllib.parse import unquote

from gridsight.core.errors import InputError, SettingsError, TooLargeError
from gridsight.media.photos import PHOTO_SUFFIXES, Photo, photos_in
from gridsight.settings.paths import is_file
from gridsight.settings.source import Source, looks_like_uri

if TYPE_CHECKING:
    import requests

VIDEO_SUFFIXES = frozenset(
    {".264", ".265", ".3gp", ".asf", ".avi", ".dav", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg"}
    | {".mjpg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv", ".y4m"}
)
_LARGEST_DOWNLOAD = 64 << 20
_STALL_SECONDS, _DOWNLOAD_SECONDS = 15, 300


@dataclass(frozen=True, eq=False)
class Input:
    source: str
    """As results and errors show it: without passwords."""
    name: PurePath
    """Relative; the files that are made from this input are named after it."""
    content: Callable[[], Photo] | str = field(repr=False)
    """What reads a photo, or raises InputError; or the URI of a video, with any password."""
    path: Path | None = None

    @property
    def is_video(self) -> bool:
        return isinstance(self.content, str)


def find_inputs(arguments: Sequence[str], on_error: Callable[[str, Exception], None]) -> list[Input]:
    inputs = []
    for argument in arguments:
        if argument == "-":
            inputs.append(Input("-", PurePath("stdin.jpg"), lambda: Photo(sys.stdin.buffer.read())))
        elif os.path.isdir(argument):  # noqa: PTH112 (Path("") is the current folder, and Path.is_dir can raise)
            inputs += _from_folder(Path(argument), on_error)
        elif looks_like_uri(argument) and not is_file(argument):
            inputs.append(_from_uri(argument, alone=len(arguments) == 1))
        else:
            inputs.append(_from_file(Path(argument), PurePath(Path(argument).name or "photo")))
    return inputs


def _from_file(path: Path, name: PurePath) -> Input:
    return Input(
        str(path), name, str(path) if path.suffix.lower() in VIDEO_SUFFIXES else lambda: Photo.read(path), path
    )


def _from_uri(uri: str, alone: bool) -> Input:
    try:
        source = Source.parse(uri, drop_fragment=True)
    except InputError as error:
        raise SettingsError(str(error)) from None
    if source.kind == "file":
        return _from_file(Path(source.path), PurePath(Path(source.path).name or "photo"))
    if source.kind == "http":
        return _from_url(source)
    if not alone:
        raise SettingsError(f"the camera {source} never ends, so it must be the only input; for several, use serve")
    return Input(str(source), PurePath("camera"), uri)


def _from_folder(folder: Path, on_error: Callable[[str, Exception], None]) -> list[Input]:
    photos = photos_in(folder)
    if not photos:
        on_error(str(folder), InputError(f"the folder has no photos ({', '.join(sorted(PHOTO_SUFFIXES))})"))
    return [_from_file(path, path.relative_to(folder)) for path in photos]


def _from_url(url: Source) -> Input:
    last_part = unquote(url.path.partition("?")[0].rpartition("/")[2])
    name = re.sub(r"[^\w.\-]", "_", last_part).strip(".")[:100] or "photo"
    suffix = PurePath(name).suffix.lower()
    is_video = suffix in VIDEO_SUFFIXES or (suffix not in PHOTO_SUFFIXES and _serves_video(url))
    return Input(str(url), PurePath(name), url.url() if is_video else lambda: Photo(_download(url)))


def _get(url: Source) -> requests.Response:
    import requests

    login = requests.auth.HTTPBasicAuth(url.user.encode(), url.password.encode()) if url.user or url.password else None
    return requests.get(url.url(login=False), auth=login, stream=True, timeout=_STALL_SECONDS)


def _serves_video(url: Source) -> bool:
    try:
        with _get(url) as reply:
            # Only the reader of videos answers a digest challenge.
            digest = reply.headers.get("WWW-Authenticate", "").lower().startswith("digest")
            return digest or reply.headers.get("Content-Type", "").lower().startswith(("multipart/", "video/"))
    except (OSError, ValueError):
        return False  # the download will say why


def _download(url: Source) -> bytes:
    content, deadline = bytearray(), time.monotonic() + _DOWNLOAD_SECONDS
    try:
        with _get(url) as reply:
            if not reply.ok:
                raise InputError(f"the server answers {reply.status_code} {reply.reason}")
            for chunk in reply.iter_content(16 << 10):
                content += chunk
                if len(content) > _LARGEST_DOWNLOAD or time.monotonic() > deadline:
                    raise TooLargeError(f"the download is over {_LARGEST_DOWNLOAD >> 20} MiB or {_DOWNLOAD_SECONDS} s")
    except (OSError, ValueError) as error:
        # Its own message repeats the URL, with any password.
        cause: BaseException = error
        while cause.__context__:
            cause = cause.__context__
        reason = getattr(cause, "strerror", None) or type(error).__name__
        raise InputError(f"the download failed: {reason}") from None
    return bytes(content)
