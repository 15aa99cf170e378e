"""The tuned rival's FastAPI service: `python -m benchmarks.rival_server MODEL BACKEND PORT THREADS`.

Several of these processes may share the port.
"""

from __future__ import annotations

import asyncio
import queue
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import orjson
import uvicorn
from fastapi import FastAPI, Request, Response

from benchmarks.rivals import tuned
from benchmarks.stock import StockEngine, StockSession, open_stock
from gridsight.engines.cpu import usable_cores


def serve(model: Path, backend: str, port: int, threads: int) -> None:
    cv2.setNumThreads(1)
    networks: queue.SimpleQueue[StockEngine | StockSession] = queue.SimpleQueue()
    for _ in range(threads):
        networks.put(open_stock(model, backend, threads=max(usable_cores() // threads, 1)))
    pool, app = ThreadPoolExecutor(threads), FastAPI()

    def work(jpeg: bytes) -> bytes:
        network = networks.get()
        try:
            return orjson.dumps({"detections": tuned(network, jpeg)})
        finally:
            networks.put(network)

    @app.post("/v1/detect")
    async def detect(request: Request) -> Response:
        reply = await asyncio.get_running_loop().run_in_executor(pool, work, await request.body())
        return Response(reply, media_type="application/json")

    listener = socket.create_server(("127.0.0.1", port), reuse_port=True, backlog=1024)
    print("listening", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
