"""Downloads a model's file. It reaches the disk whole and checked, or not at all."""

from __future__ import annotations

import hashlib
import io
import logging
import re
from pathlib import Path

from gridsight.core.errors import ModelError
from gridsight.core.files import write_atomically

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 30
_CHUNK_BYTES = 1 << 16
_MAX_BYTES = 512 << 20
_CALIBRATION = re.compile(rb"(\xef\xbb\xbf)?\s*TRT-", re.IGNORECASE)


def download(url: str, path: Path, sha256: str | None, card: str) -> None:
    """`card` is the web page that states the file's licence."""
    import pooch

    log.warning("downloading %s; using it means accepting NVIDIA's licence for it, stated at %s", path.name, card)
    try:
        with _Receiver(path.name) as receiver:
            downloader = pooch.HTTPDownloader(receiver, chunk_size=_CHUNK_BYTES, timeout=_SILENCE_SECONDS)
            downloader(url, receiver, None)
        content = receiver.content.getvalue()
        _check(content, path, sha256)
    except (OSError, ValueError) as error:  # the errors of requests are OSErrors
        message = (
            f"cannot download {path.name}: {error}\nGet it on another machine from {url}\nand save it here as {path}"
        )
        raise ModelError(re.sub(r"//[^/\s]*@", "//", message)) from None  # a mirror's address may hold a password
    try:
        write_atomically(path, content, mode=0o644)
    except OSError as error:
        raise ModelError(f"cannot keep {path} ({error.strerror}); free space, or set GRIDSIGHT_CACHE_DIR") from None


def is_whole(path: Path) -> bool:
    """A memory card may lose even what was synced."""
    try:
        _check(path.read_bytes(), path, None)
    except (OSError, ValueError):
        return False
    return True


def _check(content: bytes, path: Path, sha256: str | None) -> None:
    """Without a checksum, still catch a cut-off file or a proxy's login page: either would stay in the cache."""
    import onnx
    from google.protobuf.message import DecodeError

    if sha256 and hashlib.sha256(content).hexdigest() != sha256:
        raise ValueError(f"what the server sent does not have the SHA-256 {sha256}")
    try:
        whole = onnx.load_from_string(content).graph.output if path.suffix == ".onnx" else _CALIBRATION.match(content)
    except DecodeError:
        whole = None
    if not whole:
        raise ValueError(f"the server sent something else, or part of it; it starts with {content[:20]!r}")


class _Receiver:
    """The file and the progress bar that pooch writes to."""

    def __init__(self, name: str) -> None:
        from rich.console import Console
        from rich.progress import DownloadColumn, Progress

        self.content, self.total = io.BytesIO(), 0
        self._name, self._tenths = name, 0
        console = Console(stderr=True)
        self._bar = Progress(
            *Progress.get_default_columns(), DownloadColumn(), console=console, disable=not console.is_terminal
        )
        self._task = self._bar.add_task(name, total=None)

    def __enter__(self) -> _Receiver:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def write(self, chunk: bytes) -> None:
        self.content.write(chunk)
        received = self.content.tell()
        if max(received, self.total) > _MAX_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_BYTES >> 20} MB")
        self._bar.update(self._task, completed=received, total=self.total or None)
        tenths = min(10 * received // self.total, 10) if self.total else 0
        if self._bar.disable and tenths > self._tenths:
            self._tenths = tenths
            log.info("%s: %d%% of %.1f MB", self._name, 10 * tenths, self.total / 1e6)

    def _ignore(self, *arguments: object) -> None:
        """`write` sees all that these would tell."""

    flush = update = reset = close = _ignore
