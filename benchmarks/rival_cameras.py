"""The tuned rival for cameras: `python -m benchmarks.rival_cameras MODEL BACKEND URL CAMERAS WORKERS SECONDS`.

A thread for each camera decodes with OpenCV, and workers take each camera's newest frame. It prints a line when every
camera is live, counts from the next line on stdin, and prints the results a second.
"""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
from pathlib import Path
from typing import Any

import cv2

from benchmarks.rivals import tuned_on_pixels
from benchmarks.stock import StockEngine, StockSession, open_stock


def run(model: Path, backend: str, url: str, cameras: int, workers: int, seconds: float) -> float:
    cv2.setNumThreads(1)
    os.environ.update(OPENCV_FFMPEG_CAPTURE_OPTIONS="rtsp_transport;tcp", OPENCV_FFMPEG_LOGLEVEL="0")
    os.environ["OPENCV_FFMPEG_IS_THREAD_SAFE"] = "1"  # or cameras open one at a time
    turns: queue.SimpleQueue[tuple[Any, threading.Event]] = queue.SimpleQueue()
    live, results = threading.Semaphore(0), []

    def read(capture: cv2.VideoCapture) -> None:
        if not capture.isOpened():
            os._exit(1)
        free = threading.Event()
        free.set()
        live.release()
        while capture.grab():
            if free.is_set():  # a frame that must be dropped is not converted
                free.clear()
                turns.put((capture.retrieve()[1], free))

    def work(network: StockEngine | StockSession) -> None:
        while True:
            picture, free = turns.get()
            free.set()
            results.append(len(tuned_on_pixels(network, picture, picture.shape[1::-1])))

    for _ in range(workers):
        threading.Thread(target=work, args=(open_stock(model, backend, threads=1),), daemon=True).start()
    for _ in range(cameras):
        threading.Thread(
            target=lambda: read(cv2.VideoCapture(url, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])), daemon=True
        ).start()
    for _ in range(cameras):
        live.acquire()
    print("live", flush=True)
    sys.stdin.readline()
    before = len(results)
    time.sleep(seconds)
    return (len(results) - before) / seconds


if __name__ == "__main__":
    print(run(Path(sys.argv[1]), *sys.argv[2:4], *map(int, sys.argv[4:6]), float(sys.argv[6])), flush=True)
    os._exit(0)  # its threads never end, and PyCUDA aborts if one holds the context
