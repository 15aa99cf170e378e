"""A real `gridsight serve` process on a free port, for tests and benchmarks."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

GRIDSIGHT = [sys.executable, "-m", "gridsight"]


def wait_until(condition, seconds=30, what=None):
    """The first true value of `condition()`. `what()` describes a failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s: {what() if what else condition}"
        time.sleep(0.02)
    return value


class Server:
    """`url` and `port` say where it listens; `http` is a client for it, with no key."""

    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        self.port = int(self.wait_for_log(r"listening on http://\S+:(\d+)\n")[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for_log(self, pattern, seconds=540):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, f"the server ended with code {self.process.returncode}:\n{self.log}"
            return match

        return wait_until(found, seconds)

    def wait_until_ready(self):
        self.wait_for_log("gridsight: ready: ")

    def metric(self, series):
        """Such as `gridsight_batch_size_sum{model="a"}`; 0 while there is no such series."""
        match = re.search(rf"^{re.escape(series)} (\S+)$", self.http.get("/metrics").raise_for_status().text, re.M)
        return float(match[1]) if match else 0

    def stop(self):
        """Sends SIGTERM, and gives the exit code."""
        self.process.terminate()
        return self.process.wait(30)


@contextmanager
def serve(*arguments, env=None, ready=True, program=GRIDSIGHT):
    """`with serve("--model", path) as server:`. `env` adds variables; `ready=False` does not wait for the models."""
    with tempfile.TemporaryDirectory() as folder:
        log_path = Path(folder, "log")
        command = [*program, "serve", "--port", "0", *map(str, arguments)]
        with log_path.open("wb") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **(env or {})})
        try:
            server = Server(process, log_path)
            with server.http:
                if ready:
                    server.wait_until_ready()
                yield server
        finally:
            process.terminate()
            try:
                process.wait(10)
            finally:
                process.kill()
                print(log_path.read_text(), file=sys.stderr)
