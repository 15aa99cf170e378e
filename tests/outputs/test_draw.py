import shutil
import subprocess

import cv2
import numpy as np
import pytest

from gridsight import Frame
from gridsight.media import fonts
from gridsight.media.draw import annotated_jpeg, draw
from tests.outputs.pictures import box_colored, found, plain


def test_box_is_drawn_on_a_copy_where_it_was_found():
    frame = plain((640, 480))
    marked = box_colored(draw(frame, found([(100, 150, 300, 400)], (640, 480))))
    assert marked[150:400, 100].all() and marked[150:400, 300].all() and marked[400, 100:300].all()
    assert not marked[155:395, 105:295].any()
    assert not frame.to_bgr().any()


def test_a_box_without_a_confidence_shows_only_its_label():
    detected = found([(100, 150, 101, 400)], (640, 480))
    true = detected.updated(confidence=np.zeros(1, np.float32))
    with_score, without = (draw(plain((640, 480)), each).any(axis=(0, 2)).sum() for each in (detected, true))
    assert 10 < without < with_score - 25


def test_boxes_follow_rotation_and_scaling():
    frame = Frame((np.zeros((480, 640), np.uint8),), "gray", 640, 480, rotation=90)
    picture = draw(frame, found([(100, 200, 400, 600)], (480, 640)), max_side=160)
    assert picture.shape == (160, 120, 3)
    assert box_colored(picture)[150, 25:100].all()


@pytest.mark.parametrize("chroma", [[(51, 76, 2)], [(51, 76)] * 2])
def test_scaled_video_frame_keeps_its_colours(chroma):
    planes = [np.full(shape, 90, np.uint8) for shape in [(101, 151), *chroma]]
    frame = Frame(tuple(planes), "nv12" if len(planes) == 2 else "i420", 151, 101, matrix="bt709")
    small = draw(frame, found([], (151, 101)), max_side=67)
    assert small.shape == (45, 67, 3) and (small == frame.to_bgr()[0, 0]).all()


@pytest.mark.parametrize("size", [(160, 120), (1920, 1080), (4000, 2200)])
def test_label_is_legible_and_inside_the_picture_at_any_size(size):
    width, height = size
    marked = box_colored(draw(plain(size), found([(width - 1, 0, width, 1)], size)))
    rows, columns = marked.any(axis=1).sum(), marked.any(axis=0).sum()
    assert max(16, height / 50) <= rows <= max(20, height / 25)
    assert columns > 3 * rows


@pytest.mark.parametrize("size", [(1, 1), (3, 2000), (65_535, 2)])
@pytest.mark.parametrize("label", ["", "two\nlines", "long" * 5000])
def test_odd_pictures_and_labels_still_give_a_jpeg(size, label):
    jpeg = annotated_jpeg(plain(size), found([(0, 0, *size)], size, [label]))
    assert cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR).shape[0] == size[1]


@pytest.mark.parametrize("words", [("люди", "дома"), ("אדם", "כלב"), ("人物", "車両"), ("คน", "รถ"), ("גג人", "גג車")])
def test_other_scripts_are_not_drawn_as_empty_boxes(words):
    for character in "".join(words):
        if not shutil.which("fc-list") or not subprocess.check_output(["fc-list", f":charset={ord(character):x}"]):
            pytest.skip(f"needs fontconfig and a font with {character}")
    first, second = (fonts.render_text(word, 20) for word in words)
    # Missing characters would all look alike.
    assert first.tobytes() != second.tobytes()


def test_latin_labels_need_no_system_font(monkeypatch):
    monkeypatch.setattr(fonts, "_faces", list)
    assert np.asarray(fonts.render_text("no fonts here", 20)).max() == 255
