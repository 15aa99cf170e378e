"""Other inputs than 1080p, and each feature: where time or memory grows faster than the job, it shows here."""

from __future__ import annotations

import tempfile
from pathlib import Path

import av
import cv2
import numpy as np

from benchmarks import load
from benchmarks.bench import Bench, Rows
from benchmarks.photos import folder_of, run_detect
from gridsight.engines.cpu import usable_cores
from gridsight.pipeline import timing
from tests.server import serve

_FEWEST_PHOTOS = 30
_KINDS = {
    "thumbnails": ((160, 120), ".jpg"),
    "4K": ((3840, 2160), ".jpg"),
    "50 megapixels": ((8660, 5774), ".jpg"),
    "1080p PNG": ((1920, 1080), ".png"),
}


def sizes(bench: Bench) -> Rows:
    kinds = {name: [_remade(jpeg, *kind) for jpeg in bench.jpegs[:4]] for name, kind in _KINDS.items()}
    kinds["mixed"] = [bench.jpegs[0], *(photos[0] for photos in kinds.values())]
    rows = {}
    with bench.detector() as detector, serve(*bench.options) as server:
        for name, photos in kinds.items():
            python = timing.rate(detector, photos, bench.seconds)
            seconds = max(bench.seconds, _FEWEST_PHOTOS / python)
            replies = load.latencies([server.port], photos, max(usable_cores(), 4), seconds)
            with folder_of(photos, round(python * seconds)) as folder:
                cli = run_detect(folder, *bench.options)
            rows[f"Python, {name}"] = {"per_second": python}
            rows[f"REST, {name}"] = {"per_second": len(replies) / seconds}
            rows[f"CLI, {name}"] = cli
    return rows


def many_files(bench: Bench) -> Rows:
    photos, rows = [_remade(jpeg, *_KINDS["thumbnails"]) for jpeg in bench.jpegs], {}
    for count in (1_000, 10_000):
        with folder_of(photos, count) as folder:
            rows[f"CLI, {count:,} thumbnails"] = run_detect(folder, *bench.options)
    return rows


def features(bench: Bench) -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        clip = _as_h264(bench.clip, Path(folder, "clip.mp4"), 600 if bench.backend == "tensorrt" else 60)
        options = {
            "plain": [],
            "tracks, a zone and a line": ["--zone", "aisle:0.2,0.3,0.7,0.3,0.7,0.9", "--line", "middle:0.5,0,0.5,1"],
            "the motion gate": ["--motion-gate"],
            "tiles": ["--tiles"],
            "annotated": ["--annotate", Path(folder, "out.mp4")],
            "annotated and redacted": ["--annotate", Path(folder, "out.mp4"), "--redact", "0"],
        }
        return {f"CLI, H.264, {name}": run_detect(clip, *bench.options, *more) for name, more in options.items()}


def _remade(jpeg: bytes, size: tuple[int, int], suffix: str) -> bytes:
    picture = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
    return cv2.imencode(suffix, cv2.resize(picture, size))[1].tobytes()


def _as_h264(source: Path, target: Path, count: int) -> Path:
    with av.open(str(source)) as clip, av.open(str(target), "w") as output:
        video = output.add_stream("libx264", 30, options={"preset": "veryfast"}, width=1920, height=1080)
        for _, frame in zip(range(count), clip.decode(video=0)):
            output.mux(video.encode(frame))
        output.mux(video.encode())
    return target
