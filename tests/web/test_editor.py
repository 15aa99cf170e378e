"""Drawing zones and lines, and the list of events, in a real Chromium."""

import numpy as np
import pytest

from tests.events.parts import serve_events, stored, webhook, zone
from tests.server import wait_until
from tests.web.pages import expect, watched_page

NAME = "<img src=x>人"


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("editor")
    cameras = [{"id": "door"}, {"id": "yard"}, {"id": "busy", "zones": [zone(f"{NAME}{n}") for n in range(3)]}]
    with webhook(404) as hook:
        events, env = {"receivers": [{"name": "hook", "url": hook.url}]}, {"GRIDSIGHT_STATE_DIR": str(folder)}
        with serve_events(folder, events, cameras, labels=[NAME], env=env) as server:
            yield server


def open_editor(page, id):
    """Gives the function from fractions of the picture to the page's pixels."""
    page.get_by_role("button", name=f"Zones and lines of {id}").click()
    expect(page.locator("#backdrop")).to_have_js_property("width", 640)

    def at(x, y):
        box = page.locator("#backdrop").bounding_box()
        assert box["width"] / box["height"] == pytest.approx(4 / 3, abs=0.01)
        return box["x"] + x * box["width"], box["y"] + y * box["height"]

    return at


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()


def save(page, server, id):
    with page.expect_response(lambda response: response.request.method == "PUT"):
        page.get_by_role("button", name="Save").click()
    return server.http.get(f"/v1/streams/{id}/regions").json()


def lies_at(region, points):
    return np.shape(region["points"]) == np.shape(points) and np.allclose(region["points"], points, atol=0.006)


def test_zones_and_lines_are_drawn_changed_and_counted_with_the_mouse(browser, server):
    corners = zone("")["points"]
    with watched_page(browser, server) as page:
        at = open_editor(page, "door")
        page.get_by_role("button", name="Add line").click()
        page.keyboard.press("Escape")  # gives up the line, not the editor
        page.get_by_role("button", name="Add zone").click()
        for corner in [*corners, corners[0]]:
            page.mouse.click(*at(*corner))
        page.get_by_label("Name of the zone").fill("")
        page.get_by_role("button", name="Add line").click()
        drag(page, at(0.7, 0.2), at(0.7, 0.9))
        page.get_by_role("button", name="Swap in and out").click()
        assert save(page, server, "door") == {"zones": [], "lines": []}
        expect(page.locator("#editor-error")).to_contain_text("name")
        page.get_by_label("Name of the zone").fill(NAME)
        saved = save(page, server, "door")
        assert saved["zones"][0]["name"] == NAME and lies_at(saved["zones"][0], corners)
        assert lies_at(saved["lines"][0], [[0.7, 0.9], [0.7, 0.2]])
        expect(page.locator(".tally").first).to_contain_text(f"{NAME}: 1 inside")
        # Upwards, the right-hand side is the picture's right.
        assert (
            page.locator("#overlay text", has_text="in").filter(has_not_text="line").bounding_box()["x"] > at(0.7, 0)[0]
        )

        drag(page, at(0.3, 0.7), at(0.05, 0.7))  # stops at the edge, in shape
        drag(page, at(0.4, 0.3), at(0.45, 0.1))
        page.keyboard.press("ArrowRight")
        page.keyboard.press("ArrowRight")
        drag(page, at(0.2, 0.8), at(0.2, 0.95))  # a new corner
        page.mouse.dblclick(*at(0, 0.3))
        page.get_by_label("Remove the line").click()
        saved = save(page, server, "door")
        assert lies_at(saved["zones"][0], [[0.46, 0.1], [0.4, 0.8], [0.2, 0.95], [0, 0.8]]) and not saved["lines"]
        page.get_by_role("button", name="Close").click()
        expect(page.locator(".tile", has_text="door").locator(".counts")).to_contain_text(f"{NAME}: 1 inside")


def test_a_finger_draws_on_a_phone(browser, server):
    with watched_page(browser, server, viewport={"width": 360, "height": 700}, has_touch=True, is_mobile=True) as page:
        at = open_editor(page, "yard")
        page.get_by_role("button", name="Add zone").tap()
        for corner in [(0.1, 0.1), (0.6, 0.1), (0.3, 0.6)]:
            page.touchscreen.tap(*at(*corner))
        page.get_by_role("button", name="Finish zone").tap()
        screen = page.context.new_cdp_session(page)
        for kind, points in [
            ("Start", [at(0.3, 0.62)]),
            ("Move", [at(0.3, 0.8)]),
            ("Move", [at(0.3, 0.9)]),
            ("End", []),
        ]:
            touches = [{"x": x, "y": y} for x, y in points]
            screen.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": touches})
        page.get_by_role("button", name="Add line").click()
        page.touchscreen.tap(*at(0.1, 0.7))
        page.touchscreen.tap(*at(0.9, 0.7))
        saved = save(page, server, "yard")
        assert lies_at(saved["zones"][0], [[0.1, 0.1], [0.6, 0.1], [0.3, 0.9]])
        assert lies_at(saved["lines"][0], [[0.1, 0.7], [0.9, 0.7]])
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_events_are_listed_with_snapshots_and_a_refusing_receiver_shows(browser, server):
    wait_until(lambda: len(stored(server, camera="busy")) > 20)
    with watched_page(browser, server) as page:
        expect(page.locator("#health")).to_contain_text("hook: it answers 404 Not Found")
        expect(page.locator("#event-list li")).to_have_count(20)
        page.get_by_role("button", name="Older").click()
        expect(page.get_by_role("button", name="Newer")).to_be_enabled()
        page.get_by_label("Events of the camera").select_option("busy")
        page.get_by_label("Kind of event").select_option("zone_left")
        expect(page.locator("#event-list li").filter(has_not_text=f"{NAME} left {NAME}")).to_have_count(0)
        page.get_by_label("Enlarge the snapshot").first.click()
        expect(page.locator("#viewer img")).to_have_js_property("naturalWidth", 640)
