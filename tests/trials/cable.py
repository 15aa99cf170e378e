"""Two network namespaces, and between them a cable that loses or damages IP packets. The machine's own is untouched."""

import ctypes
import fcntl
import io
import os
import random
import select
import socket
import struct
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.programs import attempt, find_program, run

SERVICE_ADDRESS, CAMERA_ADDRESS = "10.9.0.1", "10.9.0.2"
_NEW_NETWORK = 0x40000000
_TUNSETIFF, _BARE_IP_PACKETS = 0x400454CA, 0x1001
_LIBC = ctypes.CDLL(None, use_errno=True)


class Cable:
    """`loss` and `damage` are shares of the packets. Damage hits what cameras send, and passes every checksum."""

    def __init__(self, service_end, camera_end, camera_namespace):
        self.loss = self.damage = 0
        self.lost = self.damaged = 0
        self.closed = False
        self._other_end = {service_end: camera_end, camera_end: service_end}
        self._camera_end, self._camera_namespace = camera_end, camera_namespace
        self._random = random.Random(9)

    @contextmanager
    def camera_side(self):
        """Sockets, threads and processes that start in here stay on that side."""
        with _and_back():
            _enter(self._camera_namespace)
            yield

    def carry(self):
        poll = select.poll()
        for end in self._other_end:
            poll.register(end, select.POLLIN)
        while not self.closed:
            for end, _ in poll.poll(100):
                packet = bytearray(os.read(end, 1 << 16))
                if self._random.random() < self.loss:
                    self.lost += 1
                    continue
                if end == self._camera_end and self._random.random() < self.damage:
                    self._damage(packet)
                os.write(self._other_end[end], packet)

    def _damage(self, packet):
        if packet[0] != 0x45 or packet[9] not in (socket.IPPROTO_TCP, socket.IPPROTO_UDP):
            return
        checksum, payload = (26, 28) if packet[9] == socket.IPPROTO_UDP else (36, 20 + (packet[32] >> 4) * 4)
        words = range(payload, len(packet) - 1, 2)
        if words:
            # Half of it goes to the first bytes, which hold the framing and RTP's header.
            place = self._random.choice(words[: self._random.choice([10, None])])
            (old,), new = struct.unpack_from(">H", packet, place), self._random.getrandbits(16)
            struct.pack_into(">H", packet, place, new)
            struct.pack_into(
                ">H", packet, checksum, (struct.unpack_from(">H", packet, checksum)[0] + old - new) % 0xFFFF
            )
            self.damaged += 1


@contextmanager
def laid_cable():
    """Meanwhile this thread is on the service's side. The namespaces have no names, so none can be left behind."""
    _skip_without_namespaces()
    with ExitStack() as stack:
        stack.enter_context(_and_back())
        camera_end = _new_side(stack, CAMERA_ADDRESS)
        camera_namespace = stack.enter_context(_own_namespace())
        cable = Cable(_new_side(stack, SERVICE_ADDRESS), camera_end, camera_namespace)
        thread = threading.Thread(target=cable.carry, name="cable", daemon=True)
        thread.start()
        try:
            yield cable
        finally:
            cable.closed = True
            thread.join()


def _skip_without_namespaces():
    find_program("ip")
    if os.geteuid() or not Path("/dev/net/tun").exists() or attempt("unshare", "--net", "true").returncode:
        pytest.skip("needs root, network namespaces and /dev/net/tun")


def _new_side(stack, address):
    _check(_LIBC.unshare(_NEW_NETWORK))
    end = stack.enter_context(io.FileIO("/dev/net/tun", "r+"))
    fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH22x", b"cable", _BARE_IP_PACKETS))
    run("ip", "address", "add", f"{address}/24", "dev", "cable")
    for device in ("lo", "cable"):
        run("ip", "link", "set", device, "up")
    # As before Linux 6.5, and so on every Jetson: each repeat of a SYN waits twice as long as the last.
    if (repeats := Path("/proc/sys/net/ipv4/tcp_syn_linear_timeouts")).exists():
        repeats.write_text("0")
    return end.fileno()


def _own_namespace():
    return Path("/proc/thread-self/ns/net").open("rb")


@contextmanager
def _and_back():
    with _own_namespace() as before:
        try:
            yield
        finally:
            _enter(before)


def _enter(namespace):
    _check(_LIBC.setns(namespace.fileno(), _NEW_NETWORK))


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
