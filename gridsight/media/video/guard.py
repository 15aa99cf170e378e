"""What a source that came through the API may reach."""

from __future__ import annotations

import ipaddress
import socket
from contextlib import suppress

from gridsight.core.errors import InputError
from gridsight.settings.camera import VideoSettings

# Clouds that serve their instances' credentials outside the link-local ranges.
_METADATA = {ipaddress.ip_address(text) for text in ("fd00:ec2::254", "fd20:ce::254", "100.100.100.200")}
# IPv4 addresses in IPv6 form: mapped, compatible and NAT64.
_EMBEDDING = [ipaddress.ip_network(text) for text in ("::ffff:0:0/96", "::/96", "64:ff9b::/96")]


def check_source(settings: VideoSettings) -> None:
    """What can be refused at once. Names are judged at each connection, by what they then resolve to."""
    source = settings.origin
    if not source.is_network:
        raise InputError(
            "a camera added through the API must have an rtsp, rtsps, http or https URL; "
            "name files and devices in the settings file or on the command line"
        )
    if settings.transport != "tcp":
        # Over UDP the camera names the address that FFmpeg sends to.
        raise InputError("a camera added through the API must use TCP; for UDP, name it in the settings file")
    with suppress(OSError):
        # The resolver knows every way to spell an address.
        for *_, address in socket.getaddrinfo(source.host.partition("%")[0], None, flags=socket.AI_NUMERICHOST):
            check_address(str(address[0]))


def check_address(text: str) -> None:
    address = ipaddress.ip_address(text.partition("%")[0])
    if address.version == 6 and not address.is_loopback and any(address in network for network in _EMBEDDING):
        address = ipaddress.IPv4Address(address.packed[-4:])
    if address.is_link_local or address.is_multicast or address in _METADATA:
        raise InputError(
            f"{address} is a link-local, multicast or metadata address, which a camera added through the API "
            "may not use; if it is a camera, name it in the settings file"
        )
