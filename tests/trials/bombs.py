"""Photos whose few pixels come with as much as possible of something else.

By name: "accepted" or words of the refusal, and a maker that takes a size in bytes.
"""

import struct
import zlib

from PIL import Image

from tests.engines.test_photos import bmp_of_runs, saved

_SMALL = Image.new("RGB", (64, 64))
JPEG, PNG, WEBP = (saved(_SMALL, format) for format in ("JPEG", "PNG", "WEBP"))
_AFTER_PNG_HEADER, _PNG_END = 33, -12
_SHORT, _LONG, _RATIONAL, _UNDEFINED = 3, 4, 5, 7


def _repeated(piece, size):
    return piece * (size // len(piece))


def _chunk(kind, body=b""):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def _png_with(chunks, at):
    return PNG[:at] + chunks + PNG[at:]


def _segment(marker, body=b""):
    return b"\xff" + marker + struct.pack(">H", len(body) + 2) + body


def _jpeg_with(segments, at=2):
    return JPEG[:at] + segments + JPEG[at:]


def _jpeg_with_exif(exif):
    pieces = (_segment(b"\xe1", b"Exif\0\0" + exif[at : at + 65_000]) for at in range(0, len(exif), 65_000))
    return _jpeg_with(b"".join(pieces))


def _webp_with(chunks, flags=0):
    body = b"WEBPVP8X" + struct.pack("<II", 10, flags) + b"\x3f\0\0" * 2 + chunks
    return b"RIFF" + struct.pack("<I", len(body)) + body


def _riff(kind, body=b""):
    return kind + struct.pack("<I", len(body)) + body + bytes(len(body) % 2)


def _directory(entries, data=b""):
    """TIFF's and EXIF's. An entry is (tag, type, count, value or place); `data` is at the place 8."""
    table = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(entries)) + table + bytes(4)


def _tiff(data, *entries, side=64, compression=1):
    usual = {256: side, 257: side, 258: 8, 259: compression, 262: 1, 273: 8, 278: side, 279: side * side}
    if any(entry[0] == 322 for entry in entries):
        del usual[273], usual[278], usual[279]
    given = {tag: (tag, _LONG, 1, value) for tag, value in usual.items()}
    return _directory(sorted({**given, **{entry[0]: entry for entry in entries}}.values()), data)


def _tiles(size, side, tile, compression=1):
    count = min(size // 4 - 64, (side // tile) ** 2)
    places = [(tag, _LONG, count, 8) for tag in (324, 325)]
    sides = [(tag, _LONG, 1, tile) for tag in (322, 323)]
    return _tiff(struct.pack("<I", 300) * (size // 4 - 64), *sides, *places, side=side, compression=compression)


def _shared_strips(size, side=2000):
    """Every row is the same deflate stream, which is nearly all empty blocks."""
    stream = b"x\1" + _repeated(b"\0\0\0\xff\xff", size) + zlib.compress(bytes(side))[2:]
    tables = struct.pack("<I", 8 + 8 * side) * side + struct.pack("<I", len(stream)) * side
    entries = [(273, _LONG, side, 8), (279, _LONG, side, 8 + 4 * side), (278, _LONG, 1, 1)]
    return _tiff(tables + stream, *entries, side=side, compression=8)


def _shared_values(size):
    """Each tag's value is the same large block."""
    return [(40_000 + number, _UNDEFINED, size, 8) for number in range(2000)]


def _exif_of_shared_values(size):
    return _directory(_shared_values(size - 30_000), bytes(size - 30_000))


def _exif_of_one_long_tag(size):
    return _directory([(274, _RATIONAL, size // 8 - 8, 8)], b"\1" * (size - 64))


def _text(size, keyword=b"k"):
    return _chunk(b"zTXt", keyword + b"\0\0" + zlib.compress(bytes(size)))


def _profile(size):
    return _chunk(b"iCCP", b"k\0\0" + zlib.compress(bytes(size)))


_FRAME = _riff(b"ANMF", bytes(6) + b"\x3f\0\0" * 2 + bytes(4) + WEBP[12:])
_EXIF_FLAG, _ANIMATION_FLAG = 8, 2

BOMBS = {
    "png-empty-chunks-first": ("100,000 chunks", lambda n: _png_with(_repeated(_chunk(b"prIv"), n), _AFTER_PNG_HEADER)),
    "png-empty-chunks-last": ("100,000 chunks", lambda n: _png_with(_repeated(_chunk(b"prIv"), n), _PNG_END)),
    "png-empty-data": ("100,000 chunks", lambda n: _png_with(_repeated(_chunk(b"IDAT"), n), _AFTER_PNG_HEADER)),
    "png-packed-text": ("accepted", lambda n: _png_with(_repeated(_text(10**6), n), _PNG_END)),
    "png-packed-exif": ("accepted", lambda n: _png_with(_text(16 * n, b"Raw profile type exif"), _PNG_END)),
    "png-packed-profiles-first": ("accepted", lambda n: _png_with(_repeated(_profile(10**6), n), _AFTER_PNG_HEADER)),
    "png-packed-profiles-last": ("accepted", lambda n: _png_with(_repeated(_profile(10**6), n), _PNG_END)),
    "png-exif-shared-values": ("accepted", lambda n: _png_with(_chunk(b"eXIf", _exif_of_shared_values(n)), _PNG_END)),
    "png-exif-long-tag": ("accepted", lambda n: _png_with(_chunk(b"eXIf", _exif_of_one_long_tag(n)), _PNG_END)),
    "png-exif-prefixes": ("accepted", lambda n: _png_with(_chunk(b"eXIf", _repeated(b"Exif\0\0", n)), _PNG_END)),
    "png-long-numbers": ("accepted", lambda n: _png_with(_chunk(b"cHRM", _repeated(b"\1\2\3\4", n)), _PNG_END)),
    "jpeg-comments-first": ("4,096 segments", lambda n: _jpeg_with(_repeated(_segment(b"\xfe"), n))),
    "jpeg-comments-last": ("4,096 segments", lambda n: _jpeg_with(_repeated(_segment(b"\xfe"), n), -2)),
    "jpeg-tables": (
        "bytes of tables",
        lambda n: _jpeg_with(_repeated(_segment(b"\xdb", bytes([0, *[1] * 64]) * 1000), n)),
    ),
    "jpeg-profiles": (
        "accepted",
        lambda n: _jpeg_with(_repeated(_segment(b"\xe2", b"ICC_PROFILE\0" + bytes(65_000)), n)),
    ),
    "jpeg-exif-last": ("4,096 segments", lambda n: _jpeg_with(_repeated(_segment(b"\xe1"), n), -2)),
    "jpeg-exif-shared-values": ("accepted", lambda n: _jpeg_with_exif(_exif_of_shared_values(n))),
    "jpeg-short-exif-shared-values": ("accepted", lambda n: _jpeg_with_exif(_exif_of_shared_values(120_000))),
    "jpeg-exif-long-tag": ("accepted", lambda n: _jpeg_with_exif(_exif_of_one_long_tag(n))),
    "jpeg-index-of-shared-values": (
        "accepted",
        lambda n: _jpeg_with(
            _segment(b"\xe2", b"MPF\0" + _directory([(tag, _RATIONAL, 4000, 8) for tag in range(2000)], b"\1" * 32_000))
        ),
    ),
    "webp-empty-chunks": ("100,000 chunks", lambda n: _webp_with(WEBP[12:] + _repeated(_riff(b"priv"), n))),
    "webp-frames": (
        "100,000 chunks",
        lambda n: _webp_with(_riff(b"ANIM", bytes(6)) + _repeated(_FRAME, n), _ANIMATION_FLAG),
    ),
    "webp-exif-shared-values": (
        "accepted",
        lambda n: _webp_with(WEBP[12:] + _riff(b"EXIF", _exif_of_shared_values(n)), _EXIF_FLAG),
    ),
    "tiff-shared-values": ("accepted", lambda n: _tiff(bytes(n), *_shared_values(n))),
    "tiff-long-tag": ("accepted", lambda n: _tiff(b"\1" * n, (282, _RATIONAL, n // 8, 8))),
    "tiff-long-palette": (
        "values in one tag",
        lambda n: _tiff(b"\1" * n, (262, _LONG, 1, 3), (320, _SHORT, n // 2, 8)),
    ),
    "tiff-exif-long-tag": ("accepted", lambda n: _tiff(_exif_of_one_long_tag(n)[8:], (34665, _LONG, 1, n - 64 + 8))),
    "tiff-exif-shared-values": (
        "accepted",
        lambda n: _tiff(_exif_of_shared_values(n)[8:], (34665, _LONG, 1, n - 30_000 + 8)),
    ),
    "tiff-strips": (
        "100,000 strips",
        lambda n: _tiff(struct.pack("<I", 8) * (n // 4), (273, _LONG, n // 4, 8), (278, _LONG, 1, 1)),
    ),
    "tiff-tiny-tiles": ("100,000 strips", lambda n: _tiles(n, 4000, 1)),
    "tiff-huge-tile": (
        "far larger",
        lambda n: _tiff(
            zlib.compress(bytes(10**7)),
            *[(tag, _LONG, 1, value) for tag, value in {322: 40_000, 323: 40_000, 324: 8, 325: 9000}.items()],
            compression=8,
        ),
    ),
    "tiff-overlapping-strips": (
        "far larger",
        lambda n: _tiff(struct.pack("<I", 8) * (n // 4), (273, _LONG, 90_000, 8), (278, _LONG, 1, 1999), side=2000),
    ),
    "tiff-shared-strips": ("do not fit", _shared_strips),
    "bmp-empty-runs": ("accepted", lambda n: bmp_of_runs(_repeated(b"\0\0", n))),
    "bmp-short-runs": ("accepted", lambda n: bmp_of_runs(_repeated(b"\1\1", n), side=2000)),
    "bmp-empty-rows": ("accepted", lambda n: bmp_of_runs(b"\1\1\0\0" * 5000, side=5000)),
}
