"""The URI of a video source, taken apart so that its secrets go nowhere by accident."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import quote, unquote, urlsplit

from gridsight.core.errors import InputError

Kind = Literal["rtsp", "http", "file", "usb", "csi"]

# FFmpeg's limit. Signed URLs take over half of it.
MAX_LENGTH = 4095
_PORTS = {"rtsp": 554, "rtsps": 322, "http": 80, "https": 443}
_SECRET_PARAMETER = re.compile(r"((?:pass|pw|token|key|secret|auth|sig|credential)[\w-]{0,20}=)[^&]*", re.IGNORECASE)
_URI = re.compile(r"([\w+.:,-]+?)://(.*)")
_DEVICE = re.compile(r"/dev/(video\d|v4l/)")
# No host is named like the end of logo@2x.png.
_PHOTO = r"[^?#]*\.(?i:jpe?g|png|webp|bmp|tiff?)"
_HOST_THEN_PHOTO = re.compile(rf"([^/?#]*@)?[\w.-]+(:\d+)?/(?=[^@]*@[^@]*$){_PHOTO}([?#].*)?")
# A password may be pasted with its #.
_BEFORE_FRAGMENT = re.compile(r"([?&](pass|pw)\w{0,20}=[^&]*|[^#])*", re.IGNORECASE)
_HOST_THEN_PATH = re.compile(r"(?:^|@)(?:localhost|\[[\w:.]+\]|[\w-]+(?:\.[\w-]+)+)(?::\d+)?/")
_ONLY_A_HOST = re.compile(r"[\w-]+(?:\.[\w-]+)+/")
# Taken for a file's name, its password would be shown.
_MISTYPED_URL = re.compile(r"\s*(rtsps?|https?)(:/|//)|([^/]*//)?[^/:]*:.*@", re.IGNORECASE)
# Python keeps a file name's bytes that are not UTF-8 as the surrogates from dc80 to dcff.
_NO_TEXT = re.compile(r"[\x00-\x1f\x7f\ud800-\udc7f\udd00-\udfff]")
_STRAY_PERCENT = re.compile(r"%(?![0-9a-fA-F]{2})")
_DEVICE_OPTIONS = {"size": r"\d{2,5}x\d{2,5}", "fps": r"[1-9]\d{0,2}", "format": r"\w+"}


@dataclass(frozen=True, repr=False)
class Source:
    """`str` and `repr` show it without its secrets."""

    kind: Kind
    path: str
    """A file's or device's path, a CSI sensor's number, or a URL's path and query."""
    scheme: str = ""
    host: str = ""
    port: int = 0
    user: str = ""
    password: str = ""
    options: dict[str, str] = field(default_factory=dict)
    """Of a USB or CSI camera."""

    @classmethod
    def parse(cls, text: str, drop_fragment: bool = False) -> Source:
        """Its errors never quote `text`. Only web links have fragments: in a camera's URL, # is an ordinary sign."""
        if not text.strip() or len(text) > MAX_LENGTH or _NO_TEXT.search(text.strip()):
            raise InputError(f"a source is one line of 1 to {MAX_LENGTH} characters")
        match = _URI.fullmatch(text.strip())
        if not match:
            if _MISTYPED_URL.match(text):
                raise InputError("a camera's URL starts with rtsp://, rtsps://, http:// or https://")
            return _device("usb", text) if _DEVICE.match(text) else cls("file", text)
        scheme, rest = match[1].lower(), match[2]
        if scheme in _PORTS:
            return _network(scheme, rest, drop_fragment)
        if scheme == "file" and "%00" not in rest:
            return cls("file", unquote(rest))
        if scheme == "v4l2":
            return _device("usb", rest)
        if scheme == "csi" and re.match(r"\d+(\?|$)", rest):
            return _device("csi", rest)
        raise InputError("a source is a video file, /dev/videoN, csi://N or an rtsp, rtsps, http or https URL")

    @property
    def is_network(self) -> bool:
        return self.kind in ("rtsp", "http")

    @property
    def is_tls(self) -> bool:
        return self.scheme in ("rtsps", "https")

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"

    def url(self, login: bool = True) -> str:
        """With its secrets: for connecting only."""
        # As little as possible is escaped, since FFmpeg cuts a login at 127 bytes.
        escaped = re.sub(r"[%/?#@+ \x00-\x1f]", lambda m: f"%{ord(m[0]):02X}", f"{self.user}:{self.password}")
        prefix = f"{escaped}@" if login and (self.user or self.password) else ""
        return f"{self.scheme}://{prefix}{self.authority}{self.path}"

    def __repr__(self) -> str:
        if not self.is_network:
            return f"csi://{self.path}" if self.kind == "csi" else self.path.encode(errors="replace").decode()
        login = "***@" if self.user or self.password else ""
        path = _SECRET_PARAMETER.sub(r"\1***", self.path)
        return f"{self.scheme}://{login}{self.authority}{path}"


def looks_like_uri(text: str) -> bool:
    """Whether `Source.parse` takes it for more than a file's name."""
    return bool(_URI.match(text.strip()) or _MISTYPED_URL.match(text) or _DEVICE.match(text))


def _split_login(rest: str, is_web: bool) -> tuple[str, str]:
    """People paste passwords as they are, so the login runs to the last @, unless that is in a photo's name."""
    login, _, location = rest.rpartition("@")
    if ("/" in login and ":" not in login) or _ONLY_A_HOST.match(login):
        return "", rest
    as_host = re.split(r"[/?#]", location)[0]
    if is_web and (path := _HOST_THEN_PHOTO.fullmatch(f"{login}@{as_host}")):
        prefix = path[1] or ""
        return prefix[:-1], rest[len(prefix) :]
    if "/" in login.partition(":")[0] or _HOST_THEN_PATH.search(login) or (login and re.fullmatch(_PHOTO, as_host)):
        raise InputError("it is unclear where the URL's password ends; write @ as %40 in the password and the path")
    return login, location


def _network(scheme: str, rest: str, drop_fragment: bool) -> Source:
    is_web = scheme.startswith("http")
    login, location = _split_login(rest, is_web)
    if is_web and drop_fragment and (kept := _BEFORE_FRAGMENT.match(location)):
        location = kept[0]
    user, _, password = (part if _STRAY_PERCENT.search(part) else unquote(part) for part in login.partition(":"))
    try:
        parts = urlsplit(f"//{location}", allow_fragments=False)
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port or _PORTS[scheme]
    except ValueError:
        host = ""
    if not re.fullmatch(r"[\w.:%-]+", host):
        raise InputError(f"the URL has no valid host and port; write it as {scheme}://user:password@host:port/path")
    path = quote(location[len(parts.netloc) :], safe="%/?&=:;,+@!$'()*[]~", errors="surrogateescape")
    return Source("http" if is_web else "rtsp", path, scheme, host, port, user, password)


def _device(kind: Kind, text: str) -> Source:
    path, _, query = text.partition("?")
    options = {key: value for key, _, value in (item.partition("=") for item in query.split("&") if item)}
    if not all(key in _DEVICE_OPTIONS and re.fullmatch(_DEVICE_OPTIONS[key], value) for key, value in options.items()):
        raise InputError("a USB or CSI camera takes these options: ?size=1280x720&fps=30&format=mjpeg")
    return Source(kind, path, options=options)
