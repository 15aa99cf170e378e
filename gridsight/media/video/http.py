"""Opens an HTTP camera over sockets of our own, so that the guard sees every redirect."""

from __future__ import annotations

import http.client
import re
import urllib.request as urllib
from dataclasses import replace
from typing import Any, Iterator

from gridsight.core.errors import InputError
from gridsight.media.video.link import Link
from gridsight.settings.source import Source

_MAX_PICTURE_BYTES = 32 << 20
_MAX_HEADER_BYTES = 1 << 16
_END_AND_BOUNDARY = re.compile(rb"\xff\xd9[\0\r\n]*--[ -~]*\r?\n$")


def open_http(source: Source, link: Link) -> http.client.HTTPResponse:
    def connection(tls: bool) -> Any:
        class Connection(http.client.HTTPConnection):
            default_port = 443 if tls else 80

            def connect(self) -> None:
                self.sock = link.connect(self.host, self.port, tls)

        return Connection

    class Handler(urllib.AbstractHTTPHandler):
        http_request = https_request = urllib.AbstractHTTPHandler.do_request_

        def http_open(self, request: urllib.Request) -> http.client.HTTPResponse:
            if source.is_tls:
                raise InputError("the camera redirects to something other than an https URL")
            return self.do_open(connection(False), request)

        def https_open(self, request: urllib.Request) -> http.client.HTTPResponse:
            return self.do_open(connection(True), request)

    # The login is for this host and port alone, wherever a redirect leads.
    logins = urllib.HTTPPasswordMgrWithDefaultRealm()
    if source.user or source.password:
        logins.add_password(None, replace(source, path="/").url(login=False), source.user, source.password)
    # Not `build_opener`, which would add files, FTP and proxies.
    opener = urllib.OpenerDirector()
    for handler in (
        Handler(),
        urllib.UnknownHandler(),
        urllib.HTTPRedirectHandler(),
        urllib.HTTPDigestAuthHandler(logins),
        urllib.HTTPBasicAuthHandler(logins),
        urllib.HTTPDefaultErrorHandler(),
        urllib.HTTPErrorProcessor(),
    ):
        opener.add_handler(handler)
    response: http.client.HTTPResponse = opener.open(source.url(login=False))
    return response


def is_mjpeg(response: http.client.HTTPResponse) -> bool:
    return response.headers.get_content_maintype() == "multipart"


def jpegs(response: http.client.HTTPResponse) -> Iterator[bytes]:
    """The parts of a multipart stream, each as soon as it is whole. Cameras get boundaries wrong, so none is used."""
    while True:
        length, header_bytes = 0, 0
        while response.peek(1)[:1] != b"\xff":
            line = response.readline(_MAX_HEADER_BYTES)
            header_bytes += len(line)
            if not line:
                return
            if header_bytes > _MAX_HEADER_BYTES:
                raise InputError("the camera's multipart stream does not hold JPEG pictures")
            name, _, value = line.partition(b":")
            if name.lower() == b"content-length" and value.strip().isdigit():
                length = int(value[:20])
        _check_length(length)
        yield response.read(length) if length else _read_to_boundary(response)


def _read_to_boundary(response: http.client.HTTPResponse) -> bytes:
    picture = bytearray()
    while not _END_AND_BOUNDARY.search(picture[-256:]):
        line = response.readline(_MAX_HEADER_BYTES)
        if not line:
            break
        picture += line
        _check_length(len(picture))
    return bytes(picture)


def _check_length(length: int) -> None:
    if length > _MAX_PICTURE_BYTES:
        raise InputError(f"the camera sent a picture of over {_MAX_PICTURE_BYTES >> 20} MB")
