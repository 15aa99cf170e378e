"""NVDEC, the decoder of discrete GPUs, through PyNvVideoCodec."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any, Iterator

from av.packet import Packet

from gridsight.core.errors import DeviceError
from gridsight.core.frame import DevicePixels, HostPlanes
from gridsight.gpu.stream import Stream
from gridsight.media.video.picture import Look, Picture
from gridsight.media.video.pool import frame_pool

# Added to time stamps, which may be negative, on their way through the binding.
_PTS_OFFSET = 1 << 40


@lru_cache(maxsize=None)
def _binding() -> Any:
    try:
        import PyNvVideoCodec
    except (ImportError, RuntimeError) as error:  # RuntimeError: the driver's video libraries are missing
        raise DeviceError(
            f"PyNvVideoCodec cannot be imported ({_summary(error)}); install gridsight's [gpu] extra, "
            "and in Docker set NVIDIA_DRIVER_CAPABILITIES=compute,utility,video"
        ) from None
    return PyNvVideoCodec


class Nvdec:
    name = "nvdec"

    def __init__(self, codec: str, look: Look, live: bool, gpu: int) -> None:
        nvc = _binding()
        self._look = look._replace(format="nv12")
        self._pool = frame_pool(gpu)
        self._gpu = self._pool.gpu
        self._packet = nvc.PacketData()
        # Without this flag the parser waits for the start of the next picture.
        self._packet.decode_flag = int(nvc.VideoPacketFlag.ENDOFPICTURE)
        self._size_checked = False
        self._decoder: Any = None
        with self._gpu.current():
            self._stream = Stream(self._gpu)
            try:
                self._decoder = nvc.CreateDecoder(
                    gpuid=gpu,
                    codec=nvc.cudaVideoCodec.H264 if codec == "h264" else nvc.cudaVideoCodec.HEVC,
                    cudacontext=self._gpu.handle,
                    cudastream=self._stream.handle,
                    usedevicememory=True,
                    latency=nvc.DisplayDecodeLatencyType.LOW if live else nvc.DisplayDecodeLatencyType.NATIVE,
                )
            except Exception as error:  # the binding's errors share no other base
                self._stream.close()
                raise DeviceError(f"NVDEC does not start: {_summary(error)}") from None

    def decode(self, packet: Packet[Any], pts: int) -> Iterator[Picture]:
        self._packet.pts = pts + _PTS_OFFSET
        return self._feed(packet.buffer_ptr, packet.size)

    def drain(self) -> Iterator[Picture]:
        self._packet.decode_flag = 0
        return self._feed(0, 0)

    def close(self) -> None:
        with self._gpu.current():
            self._stream.wait()
            self._decoder = None
            self._stream.close()
            self._pool.trim()

    def _feed(self, address: int, size: int) -> Iterator[Picture]:
        packet, look = self._packet, self._look
        packet.bsl_data, packet.bsl = address, size
        try:
            surfaces = self._decoder.Decode(packet)
        except Exception as error:
            raise DeviceError(f"NVDEC failed: {_summary(error)}") from None
        for surface in surfaces:
            if not self._size_checked:
                if surface.framesize() != look.width * look.height * 3 // 2:
                    raise DeviceError(f"NVDEC gave {surface.framesize()} bytes for {look.width}x{look.height} pixels")
                self._size_checked = True
            yield Picture(surface.getPTS() - _PTS_OFFSET, look, partial(self._keep, surface.GetPtrToPlane(0)))

    def _keep(self, address: int) -> DevicePixels | HostPlanes:
        width, height = self._look.width, self._look.height
        with self._gpu.current():
            return self._pool.keep(self._stream, address, address + width * height, width, width, height)


def _summary(error: Exception) -> str:
    return " ".join(str(error).partition("===")[0].split())[:300]
