"""A real RTSP server on loopback, and cameras that play clips into it. It needs MediaMTX, but no FFmpeg program."""

import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import av

from gridsight.media.h264.mux import add_like
from tests.server import wait_until


def find_mediamtx():
    return os.environ.get("GRIDSIGHT_MEDIAMTX") or shutil.which("mediamtx")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RtspServer:
    """MediaMTX with only RTSP on. Anyone may publish; `login`, a (user, password), is asked of readers.

    `settings` are further keys of MediaMTX's own.
    """

    def __init__(self, folder, login=None, host="127.0.0.1", udp=False, **settings):
        self.host, self.port = host, free_port()
        self._folder = Path(folder)
        self._process = None
        self._publishers = []
        reader = {"user": login[0], "pass": login[1]} if login else {"user": "any"}
        rtp_port = free_port() // 2 * 2
        self._settings = {
            "logLevel": "warn",
            **dict.fromkeys(["rtmp", "hls", "webrtc", "srt", "api", "metrics", "pprof", "playback"], False),
            "rtspAddress": f"{host}:{self.port}",
            "rtspTransports": ["tcp", "udp"] if udp else ["tcp"],
            "rtpAddress": f"{host}:{rtp_port}",
            "rtcpAddress": f"{host}:{rtp_port + 1}",
            "writeQueueSize": 4096,
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                {**reader, "permissions": [{"action": "read"}]},
            ],
            "paths": {"all_others": {}},
            **settings,
        }

    def url(self, name="camera", login=""):
        return f"rtsp://{login}{'@' if login else ''}{self.host}:{self.port}/{name}"

    def start(self):
        """Also after `stop`: on the same port, and the publishers come back by themselves."""
        config = self._folder / f"mediamtx-{self.port}.yml"
        config.write_text(json.dumps(self._settings))
        log = config.with_suffix(".log")
        with log.open("ab") as output:
            self._process = subprocess.Popen([find_mediamtx(), config], cwd=self._folder, stdout=output, stderr=output)

        def listening():
            assert self._process.poll() is None, log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex((self.host, self.port)) == 0

        wait_until(listening)
        return self

    def stop(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        """Its sockets stay open, and nothing more comes."""
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def publish(self, clip, name="camera", audio=False):
        """Plays `clip` in a loop, and returns once it can be read. Any number of readers may share it."""
        publisher = Publisher(clip, self.url(name), audio)
        self._publishers.append(publisher)
        wait_until(lambda: publisher.sent, what=lambda: publisher.error)
        return publisher

    def close(self):
        self.stop()
        for publisher in self._publishers:
            publisher.close()

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.close()


class Publisher:
    """Remuxes a clip at its real rate. With `audio`, the clip's sound is listed before its video, but not sent."""

    def __init__(self, clip, url, audio=False):
        self.url = url
        self.sent = 0
        self.sent_at = {}
        """When each frame of the clip was last sent, by its place in decoding order and `time.monotonic`."""
        self.paused = False
        self.error = None
        self._clip, self._audio = str(clip), audio
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="publisher", daemon=True)
        self._thread.start()

    def close(self):
        self._stopped.set()
        self._thread.join()

    def _run(self):
        while not self._stopped.is_set():
            try:
                self._play()
            except (av.FFmpegError, OSError) as error:
                self.error = error
                self._stopped.wait(0.1)

    def _play(self):
        options = {"rtsp_transport": "tcp", "timeout": "5000000", "max_interleave_delta": "1"}
        output = av.open(self.url, "w", format="rtsp", container_options=options)
        try:
            with av.open(self._clip) as clip:
                video = clip.streams.video[0]
                if self._audio:
                    add_like(output, clip.streams.audio[0])
                target, tick = add_like(output, video), video.time_base
                packets = [(bytes(p), p.pts, p.dts, p.is_keyframe) for p in clip.demux(video) if p.size]
                first = packets[0][2]
                length = packets[-1][2] - first + round(1 / video.average_rate / tick)
            start, offset = time.monotonic(), -first
            while True:
                for number, (content, pts, dts, keyframe) in enumerate(packets):
                    if self._stopped.wait(start + float((dts + offset) * tick) - time.monotonic()):
                        return
                    if self.paused:
                        continue
                    packet = av.Packet(len(content))
                    packet.update(content)
                    packet.pts, packet.dts, packet.time_base = pts + offset, dts + offset, tick
                    packet.is_keyframe, packet.stream = keyframe, target
                    self.sent_at[number] = time.monotonic()
                    output.mux(packet)
                    self.sent += 1
                offset += length
        finally:
            with suppress(av.FFmpegError, OSError):
                output.close()
