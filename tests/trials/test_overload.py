"""Ten times the uploads that the service can serve, some from clients that crawl, stall or vanish, beside a camera."""

import asyncio
import random
import time
from collections import defaultdict
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import yaml

from gridsight.media.sample import sample_jpeg
from tests.outputs.scene import status
from tests.server import serve, wait_until
from tests.stubs import write_one_box_model
from tests.video.clips import write_clip

PHOTO = sample_jpeg()
UPLOAD = b"POST /v1/detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(PHOTO), PHOTO)
PROBE = b"GET /readyz HTTP/1.1\r\nHost: localhost\r\n\r\n"
MANNERS = {"plain": 0.94, "crawls": 0.02, "stalls": 0.02, "vanishes": 0.02}


class Outcome(NamedTuple):
    seconds: dict
    """Of each reply, by the client's manner and the status."""
    camera_frames: int
    peak_mb: float


async def ask(port, request, manner, seconds):
    started = time.monotonic()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        half = len(request) // 2
        writer.write(request[:half] if manner in ("crawls", "stalls") else request)
        if manner == "vanishes":
            return
        if manner == "crawls":
            await asyncio.sleep(1)
            writer.write(request[half:])
        head = await reader.readuntil(b"\r\n\r\n")
        code = int(head.split()[1])
        assert code != 503 or b"retry-after: 1" in head
        seconds[manner, code].append(time.monotonic() - started)
        writer.transport.abort()


async def flood(server, rate, duration):
    """Clients come at their own rate, whatever the service does."""
    choose, process = random.Random(0), psutil.Process(server.process.pid)
    seconds, clients, peak = defaultdict(list), [], 0
    frames, started, sent = status(server, "door")["frames"], time.monotonic(), 0
    while sent < int(rate * duration):
        for manner in choose.choices(list(MANNERS), MANNERS.values(), k=int(rate / 10) + 1):
            clients.append(asyncio.ensure_future(ask(server.port, UPLOAD, manner, seconds)))
            sent += 1
        clients.append(asyncio.ensure_future(ask(server.port, PROBE, "probes", seconds)))
        peak = max(peak, process.memory_info().rss)
        await asyncio.sleep(started + sent / rate - time.monotonic())
    frames = (await asyncio.get_running_loop().run_in_executor(None, status, server, "door"))["frames"] - frames
    await asyncio.gather(*clients)
    return Outcome(seconds, frames, peak / 1e6)


async def capacity(server, duration):
    seconds = defaultdict(list)

    async def client():
        while True:
            await ask(server.port, UPLOAD, "plain", seconds)

    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(asyncio.gather(*(client() for _ in range(4))), duration)
    return len(seconds["plain", 200]) / duration


def serving(folder, **settings):
    camera = {"id": "door", "source": str(write_clip(folder / "clip.mp4", times=range(0, 3000, 100))), "loop": True}
    (folder / "settings.yaml").write_text(yaml.safe_dump({"cameras": [camera], **settings}))
    return serve("--config", folder / "settings.yaml", "--backend", "cpu")


def assert_held(server, outcome):
    codes = {manner: {code for other, code in outcome.seconds if other == manner} for manner in ("plain", "probes")}
    assert codes == {"plain": {200, 503}, "probes": {200}}
    assert {code for _, code in outcome.seconds} <= {200, 408, 503}
    assert outcome.camera_frames
    wait_until(lambda: server.metric("gridsight_queued_bytes") == 0)
    assert server.http.post("/v1/detect", content=PHOTO).status_code == 200
    assert server.stop() == 0 and "Traceback" not in server.log


@pytest.mark.once
def test_a_flood_is_refused_in_part_and_passes(tmp_path):
    models = [{"model": str(write_one_box_model(tmp_path / "box.onnx"))}]
    with serving(tmp_path, models=models, max_queued_mb=8, upload_timeout=2) as server:
        assert_held(server, asyncio.run(flood(server, rate=300, duration=1)))


@pytest.mark.soak
def test_a_minute_at_ten_times_the_capacity(tmp_path):
    """With the built-in model and the default limits. It needs a machine that does nothing else."""
    with serving(tmp_path) as server:
        before, process = asyncio.run(capacity(server, 10)), psutil.Process(server.process.pid)
        calm_mb = process.memory_info().rss / 1e6
        outcome = asyncio.run(flood(server, 10 * before, 60))
        after = asyncio.run(capacity(server, 10))
        print(f"{before:.1f} uploads a second before, {after:.1f} after; {outcome.camera_frames} frames meanwhile")
        print(f"{calm_mb:.0f} MB before, {outcome.peak_mb:.0f} at most, {process.memory_info().rss / 1e6:.0f} after")
        for key, seconds in sorted(outcome.seconds.items()):
            print(*key, len(seconds), "replies; p50 and p99:", np.percentile(seconds, (50, 99)).round(3))
        assert np.percentile(outcome.seconds["plain", 503], 90) < 0.5 and max(outcome.seconds["probes", 200]) < 1
        assert outcome.peak_mb < calm_mb + 512 + 100
        assert outcome.camera_frames > 0.8 * min(10, before) * 60 and after > 0.7 * before
        assert_held(server, outcome)
