"""What `gridsight detect` reads: files, folders, URLs and standard input."""

from __future__ import annotations

import os
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Callable, Iterator, Sequence
from urllib.parse import unquote

from gridsight.core.errors import InputError, TooLargeError
from gridsight.core.frame import Frame
from gridsight.media.photos import PHOTO_SUFFIXES, Photo, photos_in

_URL = re.compile(r"(https?://)(?:[^/?#]*@)?([^/?#]*)([^?#]*)(.*)", re.IGNORECASE | re.DOTALL)
_SECRET_PARAMETER = re.compile(r"([?&][^=&]*(?:pass|pwd|token|key|secret|sig|auth)[^=&]*=)[^&#]*", re.IGNORECASE)
_LARGEST_DOWNLOAD = 64 << 20
_STALL_SECONDS, _DOWNLOAD_SECONDS = 15, 300


@dataclass(frozen=True)
class Input:
    source: str
    """As results and errors show it: without passwords."""
    name: PurePath
    """Relative; the files that are made from this input are named after it."""
    pictures: Callable[[], Iterator[Photo | Frame]]
    """Raises InputError. A photo gives one picture."""
    path: Path | None = None


def find_inputs(arguments: Sequence[str], on_error: Callable[[str, Exception], None]) -> list[Input]:
    inputs = []
    for argument in arguments:
        url = _URL.fullmatch(argument)
        if url:
            inputs.append(_from_url(url))
        elif argument == "-":
            inputs.append(Input("-", PurePath("stdin.jpg"), lambda: iter([Photo(sys.stdin.buffer.read())])))
        elif os.path.isdir(argument):  # noqa: PTH112 (Path("") is the current folder, and Path.is_dir can raise)
            inputs += _from_folder(Path(argument), on_error)
        else:
            inputs.append(_from_file(Path(argument), PurePath(Path(argument).name or "photo")))
    return inputs


def _from_file(path: Path, name: PurePath) -> Input:
    return Input(str(path), name, lambda: iter([Photo.read(path)]), path)


def _from_folder(folder: Path, on_error: Callable[[str, Exception], None]) -> list[Input]:
    photos = photos_in(folder)
    if not photos:
        on_error(str(folder), InputError(f"the folder has no photos ({', '.join(sorted(PHOTO_SUFFIXES))})"))
    return [_from_file(path, path.relative_to(folder)) for path in photos]


def _from_url(url: re.Match[str]) -> Input:
    scheme, host, path, rest = url.groups()
    name = re.sub(r"[^\w.\-]", "_", unquote(path.rpartition("/")[2])).strip(".")[:100] or "photo"
    source = scheme + host + path + _SECRET_PARAMETER.sub(r"\1***", rest)
    return Input(source, PurePath(name), lambda: iter([Photo(_download(url[0]))]))


def _download(url: str) -> bytes:
    import requests

    content, deadline = bytearray(), time.monotonic() + _DOWNLOAD_SECONDS
    try:
        with requests.get(url, stream=True, timeout=_STALL_SECONDS) as reply:
            if not reply.ok:
                raise InputError(f"the server answers {reply.status_code} {reply.reason}")
            for chunk in reply.iter_content(16 << 10):
                content += chunk
                if len(content) > _LARGEST_DOWNLOAD or time.monotonic() > deadline:
                    raise TooLargeError(f"the download is over {_LARGEST_DOWNLOAD >> 20} MiB or {_DOWNLOAD_SECONDS} s")
    except (requests.RequestException, ValueError) as error:
        # Its own message repeats the URL, with any password.
        cause: BaseException = error
        while cause.__context__:
            cause = cause.__context__
        reason = getattr(cause, "strerror", None) or type(error).__name__
        raise InputError(f"the download failed: {reason}") from None
    return bytes(content)
