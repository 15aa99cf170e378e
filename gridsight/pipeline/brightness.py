"""A few rows of a frame's brightness, from wherever the frame is."""

from __future__ import annotations

import cv2
import numpy as np

from gridsight.core.frame import Frame, Pixels
from gridsight.gpu.device import driver, open_gpu


def brightness_rows(frame: Frame, about: int) -> Pixels:
    """Evenly spaced rows of the stored picture. Only these leave the GPU."""
    step = max(1, frame.stored_height // about)
    pixels = frame.gpu_pixels
    if pixels is None or not frame.is_yuv:
        rows = frame.host_planes()[0][::step]
        return rows if rows.ndim == 2 else np.asarray(cv2.cvtColor(rows, cv2.COLOR_BGR2GRAY))
    rows = np.empty((len(range(0, frame.stored_height, step)), frame.stored_width), np.uint8)
    with open_gpu(pixels.gpu).current():
        pixels.written.synchronize()
        copy = driver().Memcpy2D()
        copy.set_src_device(pixels.planes[0].address)
        copy.set_dst_host(rows)
        copy.src_pitch = pixels.planes[0].pitch * step
        copy.width_in_bytes = copy.dst_pitch = frame.stored_width
        copy.height = len(rows)
        copy(aligned=False)
    return rows
