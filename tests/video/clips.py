"""Small clips whose every frame is known."""

import struct
from fractions import Fraction

import av
import numpy as np

from gridsight.core.frame import yuv_to_rgb

COLOR = (200, 60, 30)  # RGB, far apart in BT.601 and BT.709
_BITS = 8
_OPTIONS = {
    "libx264": lambda gop, b: {"preset": "veryfast", "x264-params": f"keyint={gop}:bframes={b}:b-adapt=0:scenecut=0"},
    "libx265": lambda gop, b: {
        "preset": "ultrafast",
        "x265-params": f"keyint={gop}:bframes={b}:scenecut=0:open-gop=0:log-level=none:pools=1",
    },
}


def picture(number, size):
    """RGB: COLOR in the top left quarter, and `number` in bars along the bottom."""
    width, height = size
    rgb = np.full((height, width, 3), 110, np.uint8)
    rgb[: height // 2, : width // 2] = COLOR
    for bit in range(_BITS):
        rgb[height * 3 // 4 :, bit * width // _BITS : (bit + 1) * width // _BITS] = 230 if number >> bit & 1 else 20
    return rgb


def number_of(frame):
    luma = frame.host_planes()[0]
    height, width = luma.shape[:2]
    return sum(
        int(luma[height * 7 // 8, (2 * bit + 1) * width // (2 * _BITS)].mean() > 128) << bit for bit in range(_BITS)
    )


def color_of(frame):
    return frame.to_bgr()[frame.height // 4, frame.width // 4, ::-1].astype(int)


def write_clip(
    path, codec="libx264", size=(320, 240), count=30, *, gop=10, b_frames=0, format="yuv420p", matrix=None,
    full_range=False, rotation=0, times=None, first=0, audio=False, options=None,
):  # fmt: skip
    """30 frames a second, or at `times` in milliseconds. Without `matrix` the clip is untagged."""
    with av.open(str(path), "w") as container:
        sound = container.add_stream("aac", rate=8000) if audio else None
        usual = _OPTIONS[codec](gop, b_frames) if codec in _OPTIONS else {}
        stream = container.add_stream(codec, rate=30, options={**usual, **(options or {})})
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = *size, format
        context.time_base = Fraction(1, 1000 if times else 30)
        if codec not in _OPTIONS:
            context.bit_rate, context.thread_count = 4_000_000, 1
        if matrix:
            context.colorspace, context.color_range = {"bt601": 6, "bt709": 1}[matrix], 1 + full_range
        to_rgb = yuv_to_rgb(matrix or ("bt709" if size[1] > 576 else "bt601"), full_range)
        for number in range(count):
            frame = _frame(picture(first + number, size), format, to_rgb)
            frame.pts, frame.time_base = times[number] if times else number, context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
            silence.sample_rate = 8000
            container.mux([*sound.encode(silence), *sound.encode(None)])
    if rotation:
        _tag_rotation(path, rotation)
    return path


def join_clips(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


def _frame(rgb, format, to_rgb):
    if not format.startswith("yuv"):
        return av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(format=format)
    yuv = (rgb - to_rgb[:, 3]) @ np.linalg.inv(to_rgb[:, :3]).T
    frame = av.VideoFrame(rgb.shape[1], rgb.shape[0], format)
    dtype, scale = (np.uint16, 4) if "10" in format else (np.uint8, 1)
    for channel, plane in enumerate(frame.planes):
        down, across = round(frame.height / plane.height), round(frame.width / plane.width)
        rows = np.zeros((plane.height, plane.line_size // dtype().itemsize), dtype)
        rows[:, : plane.width] = (yuv[::down, ::across, channel] * scale).round()
        plane.update(rows)
    return frame


def _tag_rotation(path, clockwise):
    """Writes the matrix of an MP4's track header, as phones do."""
    cos, sin = {90: (0, 1), 180: (-1, 0), 270: (0, -1)}[clockwise]
    content = bytearray(path.read_bytes())
    matrix = [value << 16 for value in (cos, sin, 0, -sin, cos, 0, 0, 0)]
    struct.pack_into(">9i", content, content.rindex(b"tkhd") + 44, *matrix, 1 << 30)
    path.write_bytes(content)
