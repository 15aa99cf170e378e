"""Text in any script, set in whichever of the system's fonts have its characters."""

from __future__ import annotations

import itertools
import logging
import subprocess
from functools import lru_cache
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

log = logging.getLogger(__name__)


class _Face(NamedTuple):
    file: str
    number: int
    charset: tuple[range, ...]

    def has(self, character: str) -> bool:
        return any(ord(character) in span for span in self.charset)


def render_text(text: str, size: int) -> Image.Image:
    """One line as a mask, `size` pixels to the em, with a margin on either side."""
    runs = [(run, _font(face, size)) for run, face in _runs(text)]
    baseline, margin = round(size * 1.02), size // 4
    mask = Image.new("L", (round(sum(font.getlength(run) for run, font in runs)) + 2 * margin, round(size * 1.35)))
    left = float(margin)
    for run, font in runs:
        ImageDraw.Draw(mask).text((left, baseline), run, 255, font, anchor="ls")
        left += font.getlength(run)
    return mask


@lru_cache(maxsize=1024)
def _runs(text: str) -> list[tuple[str, _Face | None]]:
    # One font for the whole text where possible: shaping and direction work only within a run.
    whole = next((face for face in _faces() if all(map(face.has, text))), None)
    if whole:
        return [(text, whole)]
    groups = itertools.groupby(text, lambda character: next((face for face in _faces() if face.has(character)), None))
    runs = [("".join(characters), face) for face, characters in groups]
    if any(face is None and not run.isascii() for run, face in runs):
        log.warning("no font has every character of %r; install fontconfig, fonts-noto-core and fonts-noto-cjk", text)
    return runs


@lru_cache(maxsize=64)
def _font(face: _Face | None, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.truetype(face.file, size, face.number) if face else ImageFont.load_default(size)


@lru_cache(maxsize=None)
def _faces() -> list[_Face]:
    """Best first. Without fontconfig there is only the Latin font inside Pillow."""
    command = ["fc-match", "--sort", "--format", "%{outline}\t%{index}\t%{charset}\t%{file}\n", "sans-serif:bold"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    faces = []
    for outline, number, charset, file in (line.split("\t", 3) for line in listing.splitlines()):
        spans = ([int(end, 16) for end in span.split("-")] for span in charset.split())
        if outline == "True":  # a font of bitmaps has fixed sizes
            faces.append(_Face(file, int(number), tuple(range(span[0], span[-1] + 1) for span in spans)))
    return faces
