"""Runs each decoder, kernel and device that the machine has, and compares it with the CPU path."""

from __future__ import annotations

import tempfile
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Iterator, get_args

import av
import numpy as np
from numpy.typing import ArrayLike

from gridsight.core.errors import DeviceError
from gridsight.core.frame import Frame, PixelFormat, Pixels
from gridsight.core.job import Job, Rect
from gridsight.engines.model import Model, choose_backend
from gridsight.engines.network import Network
from gridsight.engines.trt import api
from gridsight.engines.trt.backend import dla_cores
from gridsight.gpu.device import driver, gpu_present, is_jetson, open_gpu
from gridsight.kernels.cluster import cluster
from gridsight.kernels.grid import GridSpec, Method
from gridsight.kernels.once import cluster_on_gpu, preprocess_on_gpu
from gridsight.kernels.plugins import BUILT_IN_SOURCES
from gridsight.kernels.plugins.library import library
from gridsight.kernels.preprocess import InputSpec, preprocess
from gridsight.media.h264.encoders import Encoder
from gridsight.media.photos import Photo
from gridsight.media.sample import sample_jpeg, sample_picture
from gridsight.media.video import open_video
from gridsight.pipeline.doctor import networks
from gridsight.pipeline.doctor.checks import Check
from gridsight.settings.model import ClassRules, Clustering, Filter, ModelSettings
from gridsight.settings.outputs import OutputSettings

_ENCODERS = {"H.264": ("libx264", {}), "H.265": ("libx265", {"x265-params": "log-level=none"})}
_PRECISIONS = ("float32", "float16")
_LEVELS = InputSpec(150, 100, "letterbox-center", "lanczos", np.eye(3, 4, dtype=np.float32))


def checks(found: set[str]) -> Iterator[Check]:
    """`found` names the machine's checks that passed."""
    for codec in _ENCODERS:
        yield Check(f"test: {codec}, software", partial(_software_decoder, codec))
        if "hardware video decoder" in found:
            yield Check(f"test: {codec}, hardware", partial(_hardware_against_software, codec))
    yield Check("test: encoder", _encoder)
    if "kernels" in found:
        yield Check("test: preprocess kernel", _preprocess)
        yield Check("test: cluster kernel", _cluster)
    if "hardware JPEG decoder" in found:
        yield Check("test: JPEG, hardware", lambda: _frames_agree([Photo(sample_jpeg()).compressed()]))
    if {"kernels", "TensorRT"} <= found:
        gpus, dlas = range(driver().Device.count()), range(dla_cores())
        for device in [*(f"gpu{index}" for index in gpus), *(f"dla{core}" for core in dlas)]:
            yield Check(f"test: {device}", partial(_device, device))
    if "custom layers" in found:
        yield Check("test: custom layers", _custom_layers)


def hardware_decoder(codec: str = "H.264") -> str:
    return _decode(codec, _hardware())[0]


def hardware_encoder() -> str:
    description = _encode(sample_picture(640, 360))[0]
    if "software" in description:
        raise DeviceError(
            f"{description}. Orin Nano, A100 and H100 have none; elsewhere use the NVIDIA runtime in Docker"
        )
    return description


def custom_layers_library() -> str:
    choose_backend("tensorrt")
    version = ".".join(api.tensorrt().__version__.split(".")[:2])
    return library(BUILT_IN_SOURCES, open_gpu(0).arch, version).name


def compare(ours: ArrayLike, expected: ArrayLike, tolerance: float) -> str:
    ours, expected = np.asarray(ours, float), np.asarray(expected, float)
    if ours.shape != expected.shape:
        raise DeviceError(f"gives the shape {ours.shape} for {expected.shape}; please report this")
    worst = np.abs(ours - expected).max()
    if not worst <= tolerance:
        raise DeviceError(f"differs from the CPU path by {worst:.3g}, and {tolerance} is allowed; please report this")
    return f"within {worst:.3g} of the CPU path"


@contextmanager
def _file(name: str, content: bytes = b"") -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(content)
        yield Path(folder, name)


def _hardware() -> str:
    if not gpu_present():
        raise DeviceError("it needs an NVIDIA GPU")
    return "jetson" if is_jetson() else "nvdec"


def _clip_pictures() -> list[Pixels]:
    """Neither side is a whole number of blocks, so a wrong pitch shows."""
    return [sample_picture(644, 362, seed) for seed in range(5)]


def _decode(codec: str, decoder: str) -> tuple[str, list[Frame]]:
    encoder, options = _ENCODERS[codec]
    with _file("clip.mp4") as path:
        with av.open(str(path), "w") as container:
            stream: Any = container.add_stream(
                encoder, rate=30, options={"preset": "ultrafast", "crf": "12", **options}
            )
            stream.width, stream.height = 644, 362
            for picture in _clip_pictures():
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="bgr24")))
            container.mux(stream.encode(None))
        with open_video(path, decoder=decoder) as video:
            frames = list(video)
            return str(video.decoder), frames


def _resembles(pictures: ArrayLike, originals: ArrayLike) -> str:
    if np.shape(pictures) != np.shape(originals):
        raise DeviceError(f"gives the shape {np.shape(pictures)} for {np.shape(originals)}; please report this")
    error = np.abs(np.subtract(pictures, originals, dtype=float)).mean()
    if error > 8:
        raise DeviceError(f"its pictures are {error:.1f} levels from the originals; please report this")
    return f"{error:.1f} levels from the originals"


def _software_decoder(codec: str) -> str:
    return _resembles([frame.to_bgr() for frame in _decode(codec, "software")[1]], _clip_pictures())


def _hardware_against_software(codec: str) -> str:
    name, frames = _decode(codec, _hardware())
    expected = preprocess([Job(frame) for frame in _decode(codec, "software")[1]], _LEVELS)
    return f"{name}, {compare(preprocess_on_gpu([Job(frame) for frame in frames], _LEVELS), expected, 2)}"


def _encode(picture: Pixels) -> tuple[str, bytes]:
    encoder = Encoder(OutputSettings())
    packets = [packet for index in range(5) for packet in encoder.encode(picture, index / 30)] + encoder.close()
    return str(encoder.description), b"".join(packet[0] for packet in packets)


def _encoder() -> str:
    picture = sample_picture(640, 360)
    description, content = _encode(picture)
    with _file("clip.h264", content) as path, open_video(path, decoder="software") as video:
        return f"{description}, {_resembles([frame.to_bgr() for frame in video], [picture] * 5)}"


def _frames_agree(frames: list[Any], spec: InputSpec = _LEVELS, dtype: str = "float32") -> str:
    jobs = [Job(frame, crop=crop) for frame in frames for crop in (None, Rect(7, 5, 90, 61))]
    return compare(preprocess_on_gpu(jobs, spec, dtype), preprocess(jobs, spec), 2)


def _preprocess() -> str:
    rng, frames = np.random.default_rng(0), []
    for turns, format in enumerate(get_args(PixelFormat)):
        yuv = {"nv12": [(201, 333), (101, 167, 2)], "i420": [(201, 333), (101, 167), (101, 167)]}
        shapes: Any = yuv.get(format, [(201, 333) if format == "gray" else (201, 333, 3)])
        planes = tuple(rng.integers(0, 256, shape, np.uint8) for shape in shapes)
        frames.append(Frame(planes, format, 333, 201, rotation=90 * turns % 360))
    cases = [(replace(_LEVELS, filter=filter), dtype) for filter in get_args(Filter) for dtype in _PRECISIONS]
    return max(_frames_agree(frames, *case) for case in cases)


def _cluster() -> str:
    rng = np.random.default_rng(0)
    methods = [Method.of(ClassRules(clustering=clustering)) for clustering in get_args(Clustering)]
    grid = GridSpec(20, 30, 16, 480, 320, 4 * len(methods), 0.5, (-35, -35, 35, 35))
    coverage, boxes = rng.random((2, len(methods), 20, 30)) ** 4, rng.uniform(1.5, 2, (2, grid.box_channels, 20, 30))
    verdicts = []
    for dtype in _PRECISIONS:
        results = (
            run(coverage.astype(dtype), boxes.astype(dtype), grid, methods, [None, 0.5])
            for run in (cluster_on_gpu, cluster)
        )
        ours, expected = (rows[np.lexsort(rows.T)] for rows in results)
        verdicts.append(compare(ours, expected, 0.01))
    return verdicts[0]


def _device(device: str) -> str:
    outputs = []
    with _file("self-test.onnx", networks.detectnet()) as path:
        for settings in ({"backend": "tensorrt", "device": device}, {"backend": "cpu"}):
            with closing(Model(ModelSettings.parse({"model": path, **settings}))) as model:
                batch = preprocess([Job(Frame.from_array(sample_picture()))], model.recipe.input)
                outputs.append(np.concatenate(model.infer(batch), axis=1))
    return compare(outputs[0], outputs[1], 0.02)


def _custom_layers() -> str:
    content, inputs = networks.custom_layers()
    outputs = []
    with _file("self-test-layers.onnx", content) as path:
        for backend in ("tensorrt", "cpu"):
            with Network(path, backend=backend, precision="fp32") as network:
                outputs.append(np.concatenate([array.ravel() for array in network(inputs).values()]))
    return compare(outputs[0], outputs[1], 0.001)
