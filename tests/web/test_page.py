"""The page in a real Chromium, against the real service."""

import json
import os
import shutil
import subprocess

import cv2
import pytest

from tests.outputs.scene import scene, serve_cameras, write_scene
from tests.rtsp import free_port
from tests.server import wait_until
from tests.web.pages import expect, watched_page

KEY = "open sesame"
LABEL = "<img src=x>人"
CAMERAS = 16


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    clip = write_scene(folder / "scene.mp4", range(0, 10_000, 1000))
    cameras = [{"id": f"gate-{number}", "source": str(clip), "loop": True} for number in range(CAMERAS)]
    with serve_cameras(folder, cameras, labels=[LABEL], env={"GRIDSIGHT_API_KEY": KEY}) as server:
        yield server


def unlock(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.get_by_role("button", name="Unlock").click()


@pytest.fixture
def page(browser, server):
    with watched_page(browser, server) as page:
        unlock(page, KEY)
        expect(page.locator("#model")).to_have_text("red · 640×480")  # noqa: RUF001
        yield page


def test_nothing_shows_without_the_key_and_the_page_keeps_no_copy(page, server):
    assert "default-src 'none'" in server.http.get("/").headers["Content-Security-Policy"]
    expect(page.locator("#backend")).to_have_text("CPU · FP32")
    expect(page.locator("#latency")).to_contain_text(" ms")
    assert page.evaluate("[document.cookie, localStorage.length, sessionStorage.length]") == ["", 0, 0]
    page.context.clear_cookies()
    page.reload()
    unlock(page, "wröng")
    expect(page.get_by_text("That is not the key.")).to_be_visible()
    expect(page.locator(".tile")).to_have_count(0)


def test_sixteen_cameras_move_in_two_tabs(page, server):
    other = page.context.new_page()
    other.goto(server.url)
    for tab in (page, other):
        expect(tab.locator(".tile[data-state=live]")).to_have_count(CAMERAS)
    seen = [set() for _ in range(2 * CAMERAS)]
    read = "canvases => canvases.map(canvas => canvas.width > 16 && canvas.toDataURL())"

    def all_move():
        shown = [picture for tab in (page, other) for picture in tab.locator(".tile canvas").evaluate_all(read)]
        for pictures, picture in zip(seen, shown):
            pictures.update([picture] if picture else [])
        return all(len(pictures) > 1 for pictures in seen)

    wait_until(all_move)
    expect(page.locator(".rate").first).to_contain_text("fps")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_photo_boxes_follow_the_slider_and_the_curl_line_gives_the_same(page, tmp_path):
    picture = scene(2)
    picture[64:128, 320:384, 2] = 160
    name = "it's a $(photo).png"
    cv2.imwrite(str(tmp_path / name), picture)
    page.locator("#file").set_input_files(tmp_path / name)
    expect(page.locator(".box")).to_have_count(2)
    page.locator("#threshold").fill("0.8")
    expect(page.locator(".box")).to_have_text([f"{LABEL} 100%"])
    box, whole = page.locator(".box").bounding_box(), page.locator("#picture").bounding_box()
    corner = [(box[axis] - whole[axis]) * 640 / whole["width"] for axis in "xy"]
    assert corner == pytest.approx([128, 192], abs=2)
    if shutil.which("curl"):
        env = {"PATH": os.environ["PATH"], "GRIDSIGHT_API_KEY": KEY}
        reply = subprocess.check_output(page.locator("#curl").inner_text(), shell=True, cwd=tmp_path, env=env)
        assert [found["box"] for found in json.loads(reply)["detections"]] == [pytest.approx([128, 192, 192, 256])]

    cv2.imwrite(str(tmp_path / "scan.tiff"), picture[:240])
    page.locator("#file").set_input_files(tmp_path / "scan.tiff")
    expect(page.locator("#picture")).to_have_js_property("naturalHeight", 240)

    dropped = page.evaluate_handle(
        "() => { const d = new DataTransfer(); d.items.add(new File(['<b>'], 'a')); return d }"
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
    expect(page.locator("#photo-error")).to_contain_text("it starts with b'<b>'")


def test_cameras_are_added_and_removed(page):
    def add(name, source):
        page.get_by_label("Camera name").fill(name)
        page.get_by_label("Camera address").fill(source)
        page.get_by_role("button", name="Add camera").click()

    add("back yard", "rtsp://127.0.0.1/a")
    expect(page.locator("#camera-error")).to_contain_text("The name must be")
    add("yard", "yard.mp4")
    expect(page.locator("#camera-error")).to_contain_text("must have an rtsp")
    page.get_by_text("Login").click()
    page.get_by_label("Camera user").fill("admin")
    page.get_by_label("Camera password").fill("hunter2/@$&")
    add("двор", f"rtsp://127.0.0.1:{free_port()}/a")
    tile = page.locator(".tile", has_text="двор")
    expect(tile.locator(".state")).to_have_text("retrying")
    expect(tile.locator(".problem")).to_contain_text("refused")
    assert "rtsp://***@127.0.0.1" in page.content() and "hunter2" not in page.content()
    expect(page.get_by_label("Camera password")).to_have_value("")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_label("Remove двор").click()
    expect(page.locator(".tile")).to_have_count(CAMERAS)
