import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Mirror(BaseHTTPRequestHandler):
    """Redirects to the file, as NGC does."""

    def do_GET(self):
        self.server.requests.append(self.path)
        name = self.path.rpartition("=")[2]
        if "redirect=true" in self.path:
            self.send_response(302)
            self.send_header("Location", f"/blob?name={name}")
            self.end_headers()
        elif name in self.server.files:
            content = self.server.files[name]
            self.send_response(200)
            if self.server.states_length:
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: self.server.cut_at])
        else:
            self.send_error(404)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="package")
def _server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def mirror(_server, monkeypatch, tmp_path):
    """In every test here, so that none can reach the real NGC."""
    _server.files, _server.requests, _server.cut_at, _server.states_length = {}, [], None, True
    _server.cache, _server.url = tmp_path / "cache", f"http://127.0.0.1:{_server.server_port}"
    monkeypatch.setenv("GRIDSIGHT_NGC_URL", _server.url)
    monkeypatch.setenv("GRIDSIGHT_CACHE_DIR", str(_server.cache))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return _server


@pytest.fixture
def nvinfer(tmp_path):
    """Writes a two-class config, with more lines for [property] and then any other groups."""

    def write(lines=""):
        path = tmp_path / "pgie.txt"
        path.write_text(f"[property]\nnum-detected-classes=2\nonnx-file=model.onnx\n{lines}\n")
        return path

    return write
