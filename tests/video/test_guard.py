"""Sources from the API. Forbidden addresses exist only in a patched resolver, and no socket may leave loopback."""

import socket

import pytest

from gridsight.core.errors import InputError
from gridsight.media.video.guard import check_source
from gridsight.settings.camera import VideoSettings
from tests.server import wait_until
from tests.video.mocks import mjpeg, mock, reply

LINK_LOCAL = "169.254.7.7"


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Names under .test, which FFmpeg could not resolve by itself."""
    names = {"inside.test": [LINK_LOCAL]}
    resolve, connect, attempts = socket.getaddrinfo, socket.socket.connect, []

    def getaddrinfo(host, port, *arguments, **options):
        addresses = [host] if options.get("flags") else names.get(host, [host])
        return [found for address in addresses for found in resolve(address, port, *arguments, **options)]

    def loopback_only(self, address):
        if address[0] != "127.0.0.1":
            attempts.append(address)
            raise ConnectionRefusedError
        connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(socket.socket, "connect", loopback_only)
    yield names
    assert not attempts


@pytest.mark.parametrize(
    "source",
    [
        "clip.mp4",
        "file:///clips/a.mp4",
        "/dev/video0",
        "csi://0",
        "videotestsrc ! appsink",
        "concat:a.mp4|b.mp4",
        f"rtsp://{LINK_LOCAL}/",
        "http://2851997447/",
        "http://0xa9.0xfe.7.7/",
        f"http://[::ffff:{LINK_LOCAL}]/",
        f"http://[64:ff9b::{LINK_LOCAL}]/",
        "rtsp://[fe80::7%25eth0]/",
    ],
)
def test_refused_at_once(source):
    with pytest.raises(InputError, match="API"):
        check_source(VideoSettings(source=source))


@pytest.mark.parametrize("source", ["concat:http://a/|b", "cache:http://a/", "hls+http://a/", "tcp://a:1", "rtp://a:1"])
def test_other_protocols_are_no_sources(source):
    with pytest.raises(ValueError, match="a source is"):
        VideoSettings(source=source)


@pytest.mark.parametrize("scheme", ["rtsp", "rtsps", "http", "https"])
def test_a_name_is_judged_by_all_its_addresses(watch, names, scheme):
    names["inside.test"].insert(0, "127.0.0.1")
    with mock(mjpeg()) as host:
        camera = watch(f"{scheme}://inside.test:{host.port}/", guarded=True)
        assert "link-local" in wait_until(lambda: camera.status()["error"])
    assert not host.requests


def test_a_name_is_judged_again_at_each_connection(watch, names):
    names["camera.test"] = ["127.0.0.1"]
    with mock(mjpeg(count=5)) as host:
        camera = watch(f"http://camera.test:{host.port}/", guarded=True, timeout=1)
        wait_until(lambda: camera.frames)
        names["camera.test"] = [LINK_LOCAL]
        wait_until(lambda: "link-local" in (camera.status()["error"] or ""))


@pytest.mark.parametrize(
    ("scheme", "location", "cause"),
    [
        ("http", "http://inside.test/", "link-local"),
        ("http", "file://{clip}", "status 302"),
        ("http", "ftp://inside.test/", "other than an HTTP URL"),
        ("rtsp", "rtsp://inside.test/", "link-local"),
        ("rtsp", "file://{clip}", "other than an rtsp URL"),
    ],
)
def test_redirects(watch, clip, scheme, location, cause):
    protocol = f"{scheme.upper()}/1.0"
    with mock(reply("302 Moved", f"Location: {location.format(clip=clip)}", protocol=protocol)) as host:
        camera = watch(f"{scheme}://127.0.0.1:{host.port}/", guarded=True)
        assert cause in wait_until(lambda: camera.status()["error"])


def test_ffmpeg_sees_no_redirect_that_the_relay_did_not(watch):
    with mock(reply("404 No", protocol="RTSP/1.0")) as other:
        hidden = f"Location: rtsp://127.0.0.1:{other.port}/"
        # FFmpeg by itself reads this status as 302.
        answer = f"RTSP/1.0 +0302 Moved\r\nCSeq: 1\r\n{hidden}\r\n\r\n"
        with mock(lambda head, write: write(answer.encode())) as host:
            camera = watch(f"rtsp://127.0.0.1:{host.port}/", guarded=True)
            wait_until(lambda: camera.status()["error"])
            camera.close()
    assert not other.requests


def test_playlists_are_not_followed(watch):
    with mock(mjpeg()) as other:
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://127.0.0.1:{other.port}/a.ts\n#EXT-X-ENDLIST\n"
        for kind in ["application/vnd.apple.mpegurl", "multipart/x-mixed-replace"]:
            with mock(reply("200 OK", f"Content-Type: {kind}", body=playlist)) as host:
                camera = watch(f"http://127.0.0.1:{host.port}/a.m3u8", guarded=True)
                wait_until(lambda camera=camera: camera.status()["error"])
                assert camera.frames == 0
    assert not other.requests
