"""Cameras that misbehave, on loopback."""

import socketserver
import threading
import time
from contextlib import contextmanager, suppress

import cv2

from tests.video.clips import picture


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    block_on_close = False


@contextmanager
def mock(answer):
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

    with _Server(("127.0.0.1", 0), Handler) as server:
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
