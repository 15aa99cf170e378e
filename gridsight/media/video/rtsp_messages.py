"""The messages of an RTSP handshake, on their way between FFmpeg and a camera."""

from __future__ import annotations

import hashlib
import re
import socket

from gridsight.core.errors import InputError
from gridsight.settings.source import Source

_MAX_MESSAGE = 1 << 16
_HEADER = re.compile(rb"([\w-]+):[ \t]*(.*)")
_DIGEST_FIELD = re.compile(rb'(\w+)=(?:"([^"]*)"|([^,]*))')
_SHA_CHALLENGE = re.compile(rb'www-authenticate:\s*digest\b.*\balgorithm\s*=\s*"?sha', re.IGNORECASE)
_NOT_RTSP = "the answer is not RTSP; check the port"
_CLOSED = "the camera closed the connection"


class RedirectError(Exception):
    """Its message is the new location."""


def read_head(connection: socket.socket) -> list[bytes]:
    """The lines up to the first empty one, and not a byte more. None if the connection has ended."""
    head = bytearray()
    while not head.endswith(b"\n\n"):
        byte = connection.recv(1)
        if not byte:
            return []
        if byte == b"$" and not head:  # a packet from a camera that does not wait for PLAY
            _read(connection, int.from_bytes(_read(connection, 3)[1:], "big"))
        elif byte != b"\r" and (head or byte != b"\n"):
            head += byte
        if len(head) > _MAX_MESSAGE:
            raise InputError(_NOT_RTSP)
    return bytes(head).split(b"\n")[:-2]


def readdressed(request: list[bytes], relay: str, source: Source) -> list[bytes]:
    """As if FFmpeg had called the camera itself. Servers route by the URL's host, and a digest login signs the URL."""
    method, _, rest = request[0].partition(b" ")
    url, _, version = rest.rpartition(b" ")
    if not url.startswith(relay.encode()):
        return request
    host = f"[{source.host}]" if ":" in source.host else source.host
    true_url = f"{source.scheme}://{host}:{source.port}".encode() + url[len(relay) :]
    headers = (
        _signed(line.replace(url, true_url), method, true_url, source)
        if line.startswith(b"Authorization: Digest ")
        else line
        for line in request[1:]
    )
    return [b" ".join([method, true_url, version]), *headers]


def _signed(header: bytes, method: bytes, url: bytes, source: Source) -> bytes:
    """FFmpeg's header, with the response of RFC 2617 worked out anew."""
    fields = {name: quoted or bare for name, quoted, bare in _DIGEST_FIELD.findall(header)}
    realm, nonce, count, own_nonce = (fields.get(name, b"") for name in (b"realm", b"nonce", b"nc", b"cnonce"))
    secret = _md5(source.user.encode(), realm, source.password.encode())
    if fields.get(b"algorithm") == b"MD5-sess":
        secret = _md5(secret, nonce, own_nonce)
    protection = (count, own_nonce, fields[b"qop"]) if b"qop" in fields else ()
    response = _md5(secret, nonce, *protection, _md5(method, url))
    return re.sub(rb'\bresponse="\w+"', b'response="%b"' % response, header)


def _md5(*parts: bytes) -> bytes:
    return hashlib.md5(b":".join(parts)).hexdigest().encode()


def vetted_reply(camera: socket.socket, request: list[bytes]) -> bytes:
    """The camera's next reply, written anew so that FFmpeg cannot read it otherwise than we did."""
    lines = read_head(camera)
    if not lines:
        raise InputError(_CLOSED)
    status = re.match(rb"RTSP/\d\.\d +([1-5]\d\d)\b", lines[0])
    headers = [match for match in map(_HEADER.fullmatch, lines[1:]) if match]
    values = {header[1].lower(): header[2].strip() for header in headers}
    length = values.get(b"content-length", b"0")
    if not status or not re.fullmatch(rb"\d{1,9}", length) or int(length) > _MAX_MESSAGE:
        raise InputError(_NOT_RTSP)
    if status[1].startswith(b"3"):
        raise RedirectError(values.get(b"location", b"").decode(errors="replace"))
    body = _read(camera, int(length))
    kept = _without_sha([header[0] for header in headers if header[1].lower() not in (b"content-length", b"location")])
    method, url = request[0].split(b" ")[:2]
    if method == b"DESCRIBE" and b"content-base" not in values:
        # FFmpeg uses it from here on, also once the relay is gone.
        kept.append(b"Content-Base: " + url)
    return b"\r\n".join([b"RTSP/1.0 %b -" % status[1], *kept, b"Content-Length: %d" % len(body), b"", body])


def _without_sha(headers: list[bytes]) -> list[bytes]:
    """FFmpeg answers the last digest challenge, but knows only MD5."""
    kept = [header for header in headers if not _SHA_CHALLENGE.match(header)]
    if kept != headers and not any(header.lower().startswith(b"www-authenticate:") for header in kept):
        raise InputError("the camera's digest login offers only SHA; allow MD5 in its RTSP settings")
    return kept


def _read(connection: socket.socket, length: int) -> bytes:
    content = b""
    while len(content) < length:
        chunk = connection.recv(length - len(content))
        if not chunk:
            raise InputError(_CLOSED)
        content += chunk
    return content
