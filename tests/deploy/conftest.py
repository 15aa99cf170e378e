import secrets
import ssl
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.programs import find_program, run, running
from tests.rtsp import free_port
from tests.server import wait_until


@contextmanager
def _etcd(folder):
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    options = {
        "data-dir": folder / "etcd",
        "listen-client-urls": clients,
        "advertise-client-urls": clients,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
    }
    with running([find_program("etcd"), *_flags(options)], folder / "etcd.log"):
        yield clients


def _flags(options):
    return [f"--{name}={value}" for name, value in options.items()]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """A client of a real kube-apiserver on loopback, which helm uses too. It has no nodes, so no pod starts."""
    apiserver, port, token = find_program("kube-apiserver"), free_port(), secrets.token_hex()
    url, certificate, key = f"https://127.0.0.1:{port}", tmp_path / "apiserver.crt", tmp_path / "apiserver.key"
    (tmp_path / "tokens").write_text(f"{token},admin,1,system:masters\n")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    for name, value in {"APISERVER": url, "TOKEN": token, "CAFILE": certificate}.items():
        monkeypatch.setenv(f"HELM_KUBE{name}", str(value))
    monkeypatch.setenv("HELM_NAMESPACE", "default")
    request = [find_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    run(*request, "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate)
    with _etcd(tmp_path) as etcd:
        options = {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "tls-cert-file": certificate,
            "tls-private-key-file": key,
            "token-auth-file": tmp_path / "tokens",
            "service-account-issuer": url,
            "service-account-key-file": certificate,
            "service-account-signing-key-file": key,
            # No controller makes the default account.
            "disable-admission-plugins": "ServiceAccount",
        }
        log = tmp_path / "apiserver.log"
        trust, headers = ssl.create_default_context(cafile=certificate), {"Authorization": f"Bearer {token}"}
        client = httpx.Client(base_url=url, verify=trust, headers=headers, timeout=60, trust_env=False)
        with running([apiserver, *_flags(options)], log) as process, client:

            def ready():
                assert process.poll() is None, log.read_text()
                with suppress(httpx.TransportError):
                    return client.get("/api/v1/namespaces/default").is_success

            wait_until(ready, 180, log.read_text)
            yield client
