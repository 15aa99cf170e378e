"""Events through the real process."""

import base64
import resource
import signal

import cv2
import numpy as np
import pytest

from gridsight.core.files import state_dir
from gridsight.pipeline.events.journal import database_path
from gridsight.pipeline.events.store import Store
from gridsight.settings.events import EventSettings
from tests.events.parts import Broker, event_status, serve_events, stored, timed_stop, webhook, zone
from tests.outputs.scene import status, wait_for_frames
from tests.rtsp import free_port
from tests.server import wait_until

ODD = "a/+/#%'; DROP TABLE events;--人"


def first_copies(events):
    return list(dict.fromkeys(event["id"] for event in list(events)))


@pytest.mark.once
def test_no_event_is_lost_or_reordered_over_an_outage_and_a_kill(tmp_path):
    cameras = [{"id": f"door{number}", "zones": [zone("step")]} for number in range(3)]
    with Broker(tmp_path) as broker, broker.subscriber() as messages, webhook() as hook:
        events = {"receivers": [{"name": "broker", "url": broker.url}, {"name": "hook", "url": hook.url}]}
        with serve_events(tmp_path, events, cameras) as server:
            wait_until(lambda: messages and hook.events)
            broker.stop()
            hook.status = None  # so that the kill comes with an event under way
            wait_until(lambda: all(each["behind"] >= 20 for each in event_status(server)["receivers"]))
            assert server.metric('gridsight_receiver_up{receiver="broker"}') == 0
            before_the_kill = first_copies(stored(server))
            server.process.kill()

        hook.status = 503
        with serve_events(tmp_path, events, cameras) as server:
            wait_until(lambda: all(each["state"] == "retrying" for each in event_status(server)["receivers"]))
            broker.start()
            hook.status = 204
            wait_until(lambda: len(stored(server)) > len(before_the_kill) + 12)
            for camera in cameras:
                server.http.delete(f"/v1/streams/{camera['id']}").raise_for_status()
            wait_until(lambda: not event_status(server)["waiting"])
            everything = stored(server)
            ids = first_copies(everything)
            assert ids[: len(before_the_kill)] == before_the_kill and len(ids) == len(everything)
            wait_until(lambda: all(ids[-1] in first_copies(got) for got in (messages, hook.events)))
            assert first_copies(messages) == ids and first_copies(hook.events) == ids
            assert {message["qos"] for message in messages} == {1} and hook.events[-1] == everything[-1]
            assert [(each["state"], each["lost"]) for each in event_status(server)["receivers"]] == [("ok", 0)] * 2


@pytest.mark.once
def test_a_full_disk_stalls_nothing_and_its_events_follow_later(tmp_path):
    with serve_events(tmp_path, {}) as server:
        wait_until(lambda: stored(server))
        # The process may write no file beyond this length, which its log stays under.
        usual = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4000, usual[1]))
        wait_until(lambda: event_status(server)["error"] and event_status(server)["waiting"] >= 3)
        wait_for_frames(server, "door", 5)
        assert len(stored(server)) == event_status(server)["stored"]
        assert server.metric("gridsight_events_up") == 0 and server.log.count("cannot be written") == 1
        count = (lambda now: now["stored"] + now["waiting"])(event_status(server))
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, usual)
        wait_until(lambda: not event_status(server)["error"] and event_status(server)["stored"] >= count)
        seen = [(event["kind"], event["track_id"]) for event in stored(server)]
        assert seen == [(("track_began", "track_ended")[n % 2], seen[0][1] + n // 2) for n in range(len(seen))]


@pytest.mark.once
def test_hung_receivers_do_not_hold_up_the_stop_and_open_tracks_end(tmp_path):
    with Broker(tmp_path) as broker, webhook(None) as hung, webhook() as hook:
        urls = {"frozen": broker.url, "hung": hung.url, "hook": hook.url}
        broker.process.send_signal(signal.SIGSTOP)
        try:
            with serve_events(tmp_path, {"receivers": [{"name": n, "url": u} for n, u in urls.items()]}) as server:
                wait_until(lambda: hung.requests and hook.events and hook.events[-1]["kind"] == "track_began")
                assert timed_stop(server) < 5 and "Traceback" not in server.log
        finally:
            broker.process.send_signal(signal.SIGCONT)
    assert Store(database_path(1), EventSettings()).find({}, 1)[0]["kind"] == "track_ended"


@pytest.mark.once
def test_events_are_off_until_configured(tmp_path):
    with serve_events(tmp_path, None) as server:
        wait_for_frames(server, "door", 3)
        assert event_status(server) == {"enabled": False}
        assert "events: {}" in server.http.get("/v1/events").json()["detail"]
        assert "gridsight_events" not in server.http.get("/metrics").text and not list(state_dir().glob("events*"))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The server, the broker's messages, a webhook that accepts and one that refuses."""
    folder = tmp_path_factory.mktemp("site")
    cameras = [
        {"id": "door", "zones": [zone(ODD)]},
        {"id": "masked", "track": True, "redact": ["red"]},
        {"id": "dead", "source": f"rtsp://127.0.0.1:{free_port()}/a", "loop": False},
    ]
    with Broker(folder) as broker, broker.subscriber() as messages, webhook() as hook, webhook(403) as refusing:
        secret = {"url": refusing.url.replace("//", "//me:hunter2@") + "/hunter2?a=hunter2"}
        receivers = [
            {"name": "refusing", **secret, "headers": {"Authorization": "Bearer hunter2"}},
            {"name": "broker", "url": broker.url},
            {"name": "hook", "url": hook.url, "kinds": ["zone_left"], "cameras": ["door"], "attach_snapshot": True},
        ]
        env = {"GRIDSIGHT_STATE_DIR": str(folder / "state")}
        with serve_events(folder, {"receivers": receivers}, cameras, env=env) as server:
            wait_until(lambda: len(hook.events) >= 2)
            yield server, messages, hook, refusing


def test_a_refusing_receiver_delays_no_other_is_visible_and_shows_no_secret(site):
    server, _, hook, refusing = site
    state, *others = event_status(server)["receivers"]
    assert (state["state"], state["error"], state["delivered"]) == ("retrying", "it answers 403 Forbidden", 0)
    assert state["behind"] > 4 and [each["state"] for each in others] == ["ok", "ok"]
    assert server.metric('gridsight_receiver_failures_total{receiver="refusing"}') >= 2
    assert {event["sequence"] for _, _, event in refusing.requests} == {1}
    path, headers, event = refusing.requests[0]
    assert (path, headers["Authorization"]) == ("/hunter2?a=hunter2", "Bearer hunter2")
    assert headers["Idempotency-Key"] == event["id"]
    shown = [server.http.get(path).text for path in ("/metrics", "/v1/events", "/v1/events/status", "/v1/models")]
    assert "hunter2" not in "".join([server.log, *shown]) and server.log.count("403 Forbidden") == 1
    assert {(event["kind"], event["camera"]) for event in hook.events} == {("zone_left", "door")}


def test_names_stay_text_in_topics_and_queries(site):
    server, messages, _, _ = site
    message = wait_until(lambda: next((each for each in messages if each["kind"] == "zone_entered"), None))
    assert message["topic"] == "gridsight/door/zone_entered/a%2F%2B%2F%23%25'; DROP TABLE events;--人"
    assert message["zone"] == ODD and message["box"] == pytest.approx([128, 192, 192, 256])
    assert {event["kind"] for event in stored(server, zone=ODD)} == {"zone_entered", "zone_left"}
    assert stored(server, zone="%") == stored(server, camera="' OR 1 --") == stored(server, label="") == []
    assert [event["kind"] for event in stored(server, camera="dead")] == ["camera_lost"]


def test_the_list_is_paged_and_bad_queries_are_named(site):
    server = site[0]
    everything = stored(server)
    assert [event["sequence"] for event in everything] == list(range(1, len(everything) + 1))
    assert server.http.get("/v1/events?before=5&limit=2").json()["events"] == [everything[3], everything[2]]
    assert stored(server, after=2, limit=2) == everything[2:4]
    assert stored(server, since="2001-01-01T00:00:00Z")[0] == everything[0]
    assert stored(server, until="2001-01-01T00:00:00Z") == stored(server, since="2999-01-01T00:00:00+02:00") == []
    bad = {"camra=a": "camera", "kind=x": "kind", "limit=0": "limit", "since=2026-01-01T10:00": "timezone"}
    for query, named in {**bad, f"after={1 << 63}": "after", "zone=a&zone=b": "repeated"}.items():
        reply = server.http.get(f"/v1/events?{query}")
        assert reply.status_code == 400 and named in reply.json()["detail"]
    assert server.http.get("/v1/events/none/snapshot.jpg").status_code == 404


def test_snapshots_show_the_object_and_are_redacted(site):
    server, _, hook, _ = site

    def stripes(jpeg):
        return cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)[210:240, 140:180, 1].std()

    assert base64.b64decode(hook.events[0]["snapshot_base64"]) == server.http.get(hook.events[0]["snapshot"]).content
    assert all(stripes(server.http.get(each["snapshot"]).content) > 40 for each in stored(server, camera="door"))
    masked = [event["snapshot"] for event in stored(server, camera="masked")]
    assert masked
    for path in [*masked, "/v1/streams/masked/snapshot.jpg?regions=false"]:
        assert stripes(server.http.get(path).content) < 15


def test_regions_are_replaced_and_bad_ones_change_nothing(site):
    server, path = site[0], "/v1/streams/masked/regions"
    saved = server.http.put(path, json={"zones": [zone("new")]}).raise_for_status().json()
    assert saved == {"zones": [{**zone("new"), "classes": [], "anchor": "bottom"}], "lines": []}
    wait_until(lambda: stored(server, zone="new") and status(server, "masked")["zones"]["new"]["entered"])
    for body, named in [(b"zones", "JSON"), (b"[]", "dictionary"), (b'{"lines": [{"name": "a"}]}', "points")]:
        reply = server.http.put(path, content=body)
        assert reply.status_code == 400 and named in reply.json()["detail"]
    assert server.http.get(path).json() == saved
    assert server.http.put("/v1/streams/none/regions", json={}).status_code == 404
