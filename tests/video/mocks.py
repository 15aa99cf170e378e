"""Cameras that misbehave, on loopback."""

import hashlib
import itertools
import re
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit
from urllib.request import parse_http_list, parse_keqv_list

import cv2

from tests.video.clips import picture


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    block_on_close = False


@contextmanager
def mock(answer, host="127.0.0.1"):
    """Calls `answer(request's head, write)` for each HTTP or RTSP request. The server has `port` and `requests`."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with suppress(OSError):
                while head := self.read_head():
                    server.requests.append(head)
                    answer(head, self.wfile.write)
                    if "HTTP/1" in head:
                        return

        def read_head(self):
            lines = []
            while line := self.rfile.readline().strip():
                lines.append(line.decode())
            return "\n".join(lines)

    with _Server((host, 0), Handler) as server:
        server.port, server.requests = server.server_address[1], []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def reply(status, *headers, body="", protocol="HTTP/1.0"):
    """An `answer` that is always the same."""
    text = "\r\n".join([f"{protocol} {status}", *headers, f"Content-Length: {len(body)}", "", body])
    return lambda head, write: write(text.encode())


def mjpeg(count=10**6, lengths=True):
    """An `answer` that sends numbered pictures, then stays silent."""

    def answer(head, write):
        write(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=--frame\r\n\r\n")
        for number in range(count):
            jpeg = cv2.imencode(".jpg", picture(number, (321, 241))[:, :, ::-1])[1].tobytes()
            length = b"Content-Length: %d\r\n" % len(jpeg) if lengths else b""
            write(b"--frame\r\nContent-Type: image/jpeg\r\n%b\r\n%b\r\n" % (length, jpeg))
            time.sleep(1 / 30)
        time.sleep(30)

    return answer


def rtsp_without_video(head, write):
    """Shakes hands, then sends only sender reports, like a camera whose encoder has hung."""
    sequence = next(line for line in head.splitlines() if line.startswith("CSeq"))
    sdp = "v=0\r\ns=-\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:0\r\n"
    transport = "Transport: RTP/AVP/TCP;unicast;interleaved=0-1"
    body = sdp if head.startswith("DESCRIBE") else ""
    reply("200 OK", sequence, "Session: 1", transport, body=body, protocol="RTSP/1.0")(head, write)
    while head.startswith("PLAY"):
        write(b"$\x01\x00\x1c\x80\xc8\x00\x06" + bytes(24))
        time.sleep(0.1)


class StrictCamera:
    """An `answer` that plays an Annex B clip, but only under its own host name, and checks each digest login.

    `base` is its Content-Base and `control` its track's URL, with {url} for the described one. `refused` lists the
    requests that it turned down although they had a login.
    """

    def __init__(self, clip, login, challenges, base=None, control="track1", hosts=("localhost",), early=b""):
        self.refused = []
        self._units = _units(clip)
        self._login, self._challenges, self._hosts = login, challenges, hosts
        self._base, self._control, self._early = base, control, early

    def __call__(self, head, write):
        method, url, _ = head.split(maxsplit=2)

        def answer(status, *headers, body=""):
            reply(status, re.search(r"CSeq: \d+", head)[0], *headers, body=body, protocol="RTSP/1.0")(head, write)

        if urlsplit(url).hostname not in self._hosts:
            self.refused.append(head)
            answer("404 No such host")
        elif not self._is_signed(method, url, head):
            self.refused += [head] * ("Authorization" in head)
            answer("401 No", *(f'WWW-Authenticate: Digest realm="a, b", nonce="1="{c}' for c in self._challenges))
        elif method == "DESCRIBE":
            media = f"m=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:{self._control.format(url=url)}\r\n"
            base = [f"Content-Base: {self._base.format(url=url)}"] if self._base else []
            answer("200 OK", *base, body=f"v=0\r\ns=-\r\n{media}")
        else:
            write(self._early * (method == "SETUP"))
            # So short a session makes the client send keep-alives at once.
            answer("200 OK", "Session: 1;timeout=1", "Transport: RTP/AVP/TCP;unicast;interleaved=0-1")
            if method == "PLAY":
                threading.Thread(target=_send_units, args=(write, self._units, 1 / 60), daemon=True).start()

    def _is_signed(self, method, url, head):
        def md5(*parts):
            return hashlib.md5(":".join(parts).encode()).hexdigest()

        fields = parse_keqv_list(parse_http_list("".join(re.findall("Authorization: Digest (.*)", head))))
        secret = md5(self._login[0], "a, b", self._login[1])
        if fields.get("algorithm") == "MD5-sess":
            secret = md5(secret, "1=", fields["cnonce"])
        protection = [fields[name] for name in ("nc", "cnonce", "qop") if "qop" in fields]
        return (fields.get("uri"), fields.get("response")) == (url, md5(secret, "1=", *protection, md5(method, url)))


class SwitchingCamera:
    """An `answer` that plays `clip`, raw H.264 or H.265. When that is replaced, sessions go on in the new codec."""

    def __init__(self, clip):
        self.clip = clip

    def __call__(self, head, write):
        codec = {".h264": "H264", ".hevc": "H265"}[self.clip.suffix]
        sdp = f"v=0\r\ns=-\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 {codec}/90000\r\na=control:0\r\n"
        headers = re.search(r"CSeq: \d+", head)[0], "Session: 1", "Transport: RTP/AVP/TCP;unicast;interleaved=0-1"
        reply("200 OK", *headers, body=sdp * head.startswith("DESCRIBE"), protocol="RTSP/1.0")(head, write)
        if head.startswith("PLAY"):
            _send_units(write, (unit for _ in itertools.count() for unit in _units(self.clip)), 1 / 20)


def _units(clip):
    return [unit.rstrip(b"\0") for unit in clip.read_bytes().split(b"\0\0\x01")[1:]]


def _send_units(write, units, interval):
    with suppress(OSError, ValueError):
        for number, unit in enumerate(units):
            packet = struct.pack(">BBHII", 0x80, 96, number, 3000 * number, 1) + unit
            write(struct.pack(">cBH", b"$", 0, len(packet)) + packet)
            time.sleep(interval)
