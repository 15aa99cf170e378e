"""A real broker, a webhook and a camera's clip, all on loopback."""

import getpass
import json
import socket
import ssl
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import yaml
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from tests.programs import find_program, run, running
from tests.rtsp import free_port
from tests.server import serve, wait_until
from tests.stubs import write_red_model

USER, PASSWORD = "gate", "hunter2/@$&"


class Broker:
    """Mosquitto, which keeps its subscribers' queues over a restart. `USER` may use the topics under gridsight/."""

    def __init__(self, folder, certificate=None, settings=""):
        self._program, self._folder, self._running = find_program("mosquitto"), folder, ExitStack()
        self.port, self.tls_port = free_port(), free_port()
        run(find_program("mosquitto_passwd"), "-c", "-b", folder / "logins", USER, PASSWORD)
        (folder / "rights").write_text(f"user {USER}\ntopic readwrite gridsight/#\n")
        tls = f"listener {self.tls_port} 127.0.0.1\ncertfile {certificate}\nkeyfile {certificate}\n"
        (folder / "mosquitto.conf").write_text(
            f"user {getpass.getuser()}\npassword_file {folder}/logins\nacl_file {folder}/rights\n"
            f"persistence true\npersistence_location {folder}/\nmax_queued_messages 0\n"
            f"listener {self.port} 127.0.0.1\n{settings}\n{tls if certificate else ''}"
        )
        self.url = f"mqtt://{USER}:{PASSWORD}@127.0.0.1:{self.port}"

    def start(self):
        command = [self._program, "-c", self._folder / "mosquitto.conf"]
        self.process = self._running.enter_context(running(command, self._folder / "mosquitto.log"))

        def listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_until(listening)

    def stop(self):
        self._running.close()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    @contextmanager
    def subscriber(self):
        """Yields a growing list of events, each with its `topic` and `qos`."""
        received, subscribed = [], threading.Event()
        client = Client(CallbackAPIVersion.VERSION2, "subscriber", clean_session=False)
        client.username_pw_set(USER, PASSWORD)
        client.reconnect_delay_set(0.1, 0.1)
        client.on_connect = lambda *_: client.subscribe("gridsight/#", qos=1)
        client.on_subscribe = lambda *_: subscribed.set()
        client.on_message = lambda _, __, m: received.append({**json.loads(m.payload), "topic": m.topic, "qos": m.qos})
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        try:
            assert subscribed.wait(30)
            yield received
        finally:
            client.disconnect()
            client.loop_stop()


@contextmanager
def webhook(status=200, certificate=None):
    """`.events` are those that it accepted. `.status` may be changed; with None it reads, and does not answer."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            event, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), server.status
            server.requests.append((self.path, self.headers, event))
            if status is None:
                over.wait()
                return
            if status < 300:
                server.events.append(event)
            # Like some real servers, it echoes what it was sent.
            self.send_response(status, f"{self.path} {self.headers['Authorization']}")
            self.send_header("Location", "/elsewhere")
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    over = threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.events, server.requests = status, [], []
        server.url = f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            over.set()
            server.shutdown()


def write_visit(path):
    """One second in which a red tile stands at x 128 to 192, y 192 to 256. Each repeat is a new track."""
    picture = np.zeros((480, 640, 3), np.uint8)
    picture[192:256, 128:192, 2] = 255
    picture[192:256, 128:192, 1] = np.arange(64) // 4 % 2 * 200  # stripes, which a blur would wipe out
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 10, options={"preset": "ultrafast", "crf": "10"})
        stream.width, stream.height = 640, 480
        for _ in range(10):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "bgr24")))
        container.mux(stream.encode(None))
    return path


def zone(name):
    """Round the red tile."""
    return {"name": name, "points": [[0.1, 0.3], [0.5, 0.3], [0.5, 0.8], [0.1, 0.8]]}


def serve_events(folder, events, cameras=({"id": "door", "track": True},), labels=("red",), **options):
    """Each camera repeats the visit."""
    clip = write_visit(folder / "visit.mp4")
    model = {"model": "red.onnx", "labels": list(labels), "threshold": 0.5, "filter": "nearest", "backend": "cpu"}
    write_red_model(folder / "red.onnx")
    cameras = [{"source": str(clip), "loop": True, **camera} for camera in cameras]
    (folder / "settings.yaml").write_text(yaml.safe_dump({"models": [model], "cameras": cameras, "events": events}))
    return serve("--config", folder / "settings.yaml", **options)


def stored(server, **query):
    """Oldest first."""
    return (
        server.http.get("/v1/events", params={"after": 0, "limit": 1000, **query}).raise_for_status().json()["events"]
    )


def event_status(server):
    return server.http.get("/v1/events/status").raise_for_status().json()


def timed_stop(server):
    started = time.monotonic()
    assert server.stop() == 0
    return time.monotonic() - started
