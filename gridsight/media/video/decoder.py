"""Chooses between hardware and software, anew whenever a stream changes its format."""

from __future__ import annotations

import logging
import re
from typing import Any, Iterator

import av  # noqa: F401 (first: two threads that import a package and its part at once can deadlock)
from av.bitstream import BitStreamFilterContext
from av.packet import Packet
from av.video.stream import VideoStream

from gridsight.core.errors import DeviceError
from gridsight.gpu.device import gpu_present, is_jetson
from gridsight.media.video.picture import HardwareDecoder, Look, Picture, packet_of
from gridsight.media.video.software import SoftwareDecoder
from gridsight.settings.camera import DecoderChoice

log = logging.getLogger(__name__)

# The sequence parameter set, which fixes size, depth and colours.
_SEQUENCE = {
    "h264": re.compile(rb"\0\0\x01[\x27\x47\x67](.*?)\0\0[\0\x01]", re.DOTALL),
    "hevc": re.compile(rb"\0\0\x01\x42(.*?)\0\0[\0\x01]", re.DOTALL),
}
_START_CODES = (b"\0\0\x01", b"\0\0\0\x01")
_HARDWARE_FORMATS = ("yuv420p", "yuvj420p")
_reported: set[str] = set()


class Decoder:
    """A choice other than `auto` makes a failure of the hardware an error. Formats that it lacks go to software."""

    def __init__(self, stream: VideoStream, choice: DecoderChoice, live: bool, gpu: int) -> None:
        self.name = "software"
        self._software = SoftwareDecoder(stream, live)
        self._hardware: HardwareDecoder | None = None
        self._codec, self._live, self._gpu, self._insist = stream.codec_context.name, live, gpu, choice != "auto"
        if choice == "auto" and gpu_present():
            choice = "jetson" if is_jetson() else "nvdec"
        self._kind = choice if choice in ("nvdec", "jetson") and self._codec in _SEQUENCE else None
        self._sequence: bytes | None = None
        self._awaits_keyframe = False
        self._hidden: set[int] = set()
        self._parameter_sets = stream.codec_context.extradata or b""
        self._to_annex_b = None
        if self._kind and self._parameter_sets and not self._parameter_sets.startswith(_START_CODES):
            self._to_annex_b = BitStreamFilterContext(f"{self._codec}_mp4toannexb", stream)
            self._parameter_sets = b""

    def decode(self, packet: Packet[Any]) -> Iterator[Picture]:
        try:
            if self._kind and packet.is_keyframe:
                yield from self._decode_keyframe(packet)
            elif self._hardware:
                pts = self._note(packet)
                yield from self._shown(self._hardware, self._annex_b(packet), pts)
            elif not self._awaits_keyframe:
                yield from self._software.decode(packet)
        except DeviceError as error:
            if not self._live:
                raise  # to go on would lose frames unnoticed
            self._give_up_hardware(error)
            self._awaits_keyframe = True

    def drain(self) -> Iterator[Picture]:
        if self._hardware:
            yield from (picture for picture in self._hardware.drain() if picture.pts not in self._hidden)
        else:
            yield from self._software.drain()

    def close(self) -> None:
        self._software.close()
        self._close_hardware()

    def _close_hardware(self) -> None:
        hardware, self._hardware = self._hardware, None
        if hardware:
            hardware.close()

    def _decode_keyframe(self, packet: Packet[Any]) -> Iterator[Picture]:
        pts, self._awaits_keyframe = self._note(packet), False
        content = b"".join(map(bytes, self._annex_b(packet_of(bytes(packet)))))
        found = _SEQUENCE[self._codec].search(content)
        sequence = found[1] if found else self._sequence or b""
        if sequence != self._sequence:
            yield from self.drain()
            self._close_hardware()
            self.name = "software"
            examined = self._software.examine(packet_of(bytes(packet)))
            self._sequence = sequence if examined else None
            if examined and examined[1] in _HARDWARE_FORMATS:
                try:
                    self._hardware = hardware = self._open_hardware(examined[0])
                    self.name = hardware.name
                    yield from self._shown(hardware, [packet_of(self._parameter_sets + content)], pts)
                    return
                except DeviceError as error:
                    self._give_up_hardware(error)
        if self._hardware:
            yield from self._shown(self._hardware, [packet_of(content)], pts)
        else:
            yield from self._software.decode(packet)

    def _open_hardware(self, look: Look) -> HardwareDecoder:
        if self._kind == "nvdec":
            from gridsight.media.video.nvdec import Nvdec

            return Nvdec(self._codec, look, self._live, self._gpu)
        from gridsight.media.video.jetson import JetsonDecoder

        return JetsonDecoder(self._codec, look, self._live)

    def _give_up_hardware(self, error: DeviceError) -> None:
        self._close_hardware()
        self.name = "software"
        if self._insist:
            raise error
        if str(error) not in _reported:
            _reported.add(str(error))
            log.warning("decoding video in software: %s", error)

    def _note(self, packet: Packet[Any]) -> int:
        """Remembers pictures that an edit list hides, which only FFmpeg's decoders leave out by themselves."""
        pts = packet.pts or 0
        if packet.is_discard:
            self._hidden.add(pts)
        return pts

    def _annex_b(self, packet: Packet[Any]) -> list[Packet[Any]]:
        """This empties `packet`."""
        return self._to_annex_b.filter(packet) if self._to_annex_b else [packet]

    def _shown(self, hardware: HardwareDecoder, packets: list[Packet[Any]], pts: int) -> Iterator[Picture]:
        for packet in packets:
            for picture in hardware.decode(packet, pts):
                if picture.pts not in self._hidden:
                    yield picture
