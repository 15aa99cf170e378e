"""The database and the receivers, fed by hand."""

import base64
import random
import sqlite3
import ssl
import stat
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from gridsight.analytics.events import Event, Sighting
from gridsight.core.detections import Detections
from gridsight.core.errors import SettingsError
from gridsight.core.files import damaged_path
from gridsight.core.frame import Frame
from gridsight.pipeline.events.inbox import MOST_EVENTS, Inbox
from gridsight.pipeline.events.journal import Journal
from gridsight.pipeline.events.store import New, Store
from gridsight.settings.events import EventSettings, ReceiverSettings
from gridsight.settings.loader import load_settings
from tests.events.parts import Broker, webhook
from tests.programs import find_program, run
from tests.server import wait_until

DAY = 86400


@pytest.fixture
def path(tmp_path):
    return tmp_path / "odd ?#%20 folder" / "events.db"


def store_at(path, **settings):
    return closing(Store(path, EventSettings.parse(settings)))


def journal_at(path, *receivers):
    return Journal(path, EventSettings.parse({"receivers": [{"name": n, **r} for n, r in enumerate(receivers)]}))


def new(kind="track_began", jpeg=None):
    return New({"camera": "door", "kind": kind}, time.time(), jpeg)


def sequences(store):
    return [event["sequence"] for event in store.find({}, 1000, oldest_first=True)]


def put(journal, count=1):
    for _ in range(count):
        journal.inbox.put("door", Event("camera_lost", 0))


def errors(journal):
    return [receiver["error"] for receiver in journal.status()["receivers"]]


def shift(monkeypatch, clock, seconds):
    real = getattr(time, clock)
    monkeypatch.setattr(time, clock, lambda: real() + seconds)


def test_size_is_bounded_and_pruning_says_what_each_receiver_missed(path, caplog):
    receivers = [{"name": name, "url": "http://127.0.0.1:0"} for name in ("down", "quick", "picky")]
    receivers[2]["kinds"] = ["camera_lost"]
    with store_at(path, max_mb=4, receivers=receivers) as store:
        for _ in range(100):
            store.write([new(jpeg=bytes(100_000))])
            store.cursors["quick"].sequence = store.newest
            assert store.size <= 4 << 20
        kept = sequences(store)
        assert kept == list(range(kept[0], 101)) and len(kept) > 30
        assert {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()} == {0o600}
    assert "receiver down has not had" in caplog.text and len(caplog.records) == 1
    with store_at(path, max_mb=1, receivers=receivers) as store:
        store.open()
        assert [cursor.lost for cursor in store.cursors.values()] == [kept[0] - 1, 0, 0]
        while store.write([]) or store.shrink():
            pass
        assert sequences(store)[-1] == 100
    assert path.stat().st_size <= 1 << 20


def test_small_events_in_large_batches_stay_bounded(path):
    with store_at(path, max_mb=1) as store:
        for _ in range(30):
            store.write([new()] * 500)
            while store.write([]) or store.shrink():
                pass
            assert store.size <= 1 << 20
        assert store.newest == 15_000 and 1000 < store.newest - store.oldest < 5000


def test_ages_and_order_ignore_the_wall_clocks_jumps(path, monkeypatch):
    now = time.time()
    with store_at(path, max_days=2) as store:
        for jump in (-now, now, 400 * DAY, -400 * DAY):  # starts in 1970, is set, and is wrong for a moment
            shift(monkeypatch, "time", jump)
            store.write([new()])
        assert sequences(store) == [1, 2, 3, 4]
        shift(monkeypatch, "monotonic", 1.5 * DAY)
        store.write([new()])
        shift(monkeypatch, "monotonic", DAY)
        store.write([])
        assert sequences(store) == [5]
    with store_at(path) as store:
        store.write([new()])
        assert sequences(store) == [5, 6]


@pytest.mark.parametrize(
    ("at_the_start", "once_set", "kept"),
    [
        (200, 1, True),
        (-20_000, 1, True),
        (-20_000, -20_000, True),
        (9000, 9000, True),
        (-20_000, 3, False),
        (3, 3, False),
    ],
)
def test_a_stop_counts_by_the_clock_as_it_is_an_hour_after_the_start(path, monkeypatch, at_the_start, once_set, kept):
    with store_at(path, max_days=2) as store:
        store.write([new()])
    shift(monkeypatch, "time", at_the_start * DAY)
    with store_at(path, max_days=2) as store:
        store.write([new()])
        assert sequences(store) == [1, 2]
        shift(monkeypatch, "time", (once_set - at_the_start) * DAY)
        shift(monkeypatch, "monotonic", 3600)
        store.write([])
        shift(monkeypatch, "time", 200 * DAY)  # from now on, it has no say
        store.write([])
        assert sequences(store) == ([1, 2] if kept else [2])


def test_an_idle_store_writes_nothing(path):
    with store_at(path, receivers=[{"name": "a", "url": "http://127.0.0.1:0"}]) as store:
        store.write([new()])
        before = {file: file.read_bytes() for file in path.parent.glob("*-wal")}
        store.write([])
        assert before and before == {file: file.read_bytes() for file in before}


def test_a_newer_database_is_refused_untouched_and_so_is_one_in_use(path):
    with journal_at(path), pytest.raises(SettingsError, match="another process"), journal_at(path):
        pass
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    before = path.read_bytes(), path.stat().st_mtime_ns
    with pytest.raises(SettingsError, match="version 2, not 1"), journal_at(path):
        pass
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before


def test_a_damaged_or_wiped_database_is_survived_and_ids_do_not_repeat(path):
    path.parent.mkdir()
    path.write_bytes(b"noise" * 1000)
    with webhook() as hook, journal_at(path, {"url": hook.url}) as journal:
        put(journal, 2)
        wait_until(lambda: len(hook.events) == 2)
        assert damaged_path(path).read_bytes() == b"noise" * 1000 and not journal.error
        path.unlink()
        put(journal, 2)
        wait_until(lambda: len(hook.events) == 4)
    assert [event["sequence"] for event in hook.events] == [1, 2, 1, 2]
    assert len({event["id"] for event in hook.events}) == 4


@pytest.mark.parametrize("seed", [*range(9), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(9, 150))])
def test_a_damaged_page_costs_only_its_own_events(path, seed):
    rng = random.Random(seed)
    with webhook() as hook:
        with store_at(path, receivers=[{"name": "0", "url": hook.url}]) as store:
            store.write([new(jpeg=bytes(300)) for _ in range(150)])
            before = store.find({}, 1000, oldest_first=True)
        content = bytearray(path.read_bytes())
        # The first is the schema's. A page with no events on it may be all that leads to those with some.
        start = rng.choice([at for at in range(4096, len(content), 4096) if seed > 8 or b"door" in content[at:][:4096]])
        if seed % 3 == 2:
            content = content.replace(before[seed]["id"].encode() + b'"', b"\xff" * 37, 1)
        else:
            content[start : start + 4096] = bytes(rng.randrange(256) * (seed % 3) for _ in range(4096))
        path.write_bytes(content)
        with journal_at(path, {"url": hook.url}) as journal:
            put(journal)
            wait_until(lambda: hook.events and hook.events[-1]["kind"] == "camera_lost", what=journal.status)
            after = [event for event in journal.store.find({}, 1000, oldest_first=True) if event in before]
        assert after == [event for event in before if event in after] and all(each in hook.events for each in after)
        is_root = start == root_of_events(path)
        assert len(after) >= 120 or is_root
        assert len(after) == 150 or damaged_path(path).exists()


def test_a_reader_never_joins_the_damaged_file_to_the_new_ones_log(path, monkeypatch):
    """It would empty the log's index under the writer, which can end the process with SIGBUS."""
    connect, opened, mended = sqlite3.connect, threading.Event(), threading.Event()

    def connect_and_stall(*arguments, **options):
        connection = connect(*arguments, **options)
        if not opened.is_set():
            opened.set()
            mended.wait(0.5)
        return connection

    with store_at(path) as store, ThreadPoolExecutor() as pool:
        store.write([new("garbled"), new(), new()])
        with store.open() as writer:
            writer.execute("UPDATE events SET record = '{' WHERE kind = 'garbled'")
        with pytest.raises(sqlite3.DatabaseError):
            sequences(store)
        monkeypatch.setattr(sqlite3, "connect", connect_and_stall)
        found = pool.submit(store.find, {}, 10, after=1)
        assert opened.wait(30)
        store.write([new()])
        mended.set()
        assert [event["sequence"] for event in found.result()] == [3, 2]
        assert sequences(store) == [2, 3, 4]


def root_of_events(path):
    with closing(sqlite3.connect(path)) as database:
        [(page,)] = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'events'")
    return 4096 * (page - 1)


def test_a_database_that_is_cut_short_keeps_its_earlier_events_and_the_receivers_places(path):
    with webhook() as hook:
        with store_at(path, receivers=[{"name": "0", "url": hook.url}]) as store:
            store.write([new(jpeg=bytes([number]) * 9000) for number in range(100)])
            store.cursors["0"].sequence = 20
            store.write([])
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
        with journal_at(path, {"url": hook.url}) as journal:
            wait_until(lambda: len(hook.events) >= 30, what=journal.status)
            assert [event["sequence"] for event in hook.events[:30]] == list(range(21, 51))
            assert journal.store.snapshot(hook.events[0]["id"]) == bytes([20]) * 9000


def test_a_restart_repeats_nothing_and_a_new_receiver_gets_no_history(path):
    with webhook() as old, webhook() as added:
        with journal_at(path, {"url": old.url}) as journal:
            put(journal, 120)
            wait_until(lambda: journal.status()["receivers"][0]["delivered"] == 120)
        with journal_at(path, {"url": old.url}, {"url": added.url}) as journal:
            put(journal)
            wait_until(lambda: added.events and old.events[-1]["sequence"] == 121)
    assert [event["sequence"] for event in old.events] == list(range(1, 122)) and added.events == old.events[-1:]


def test_waiting_frames_and_events_are_bounded():
    inbox, frames = Inbox(640), weakref.WeakSet()
    found = Detections(np.float32([[0, 0, 9, 9]]), np.float32([1]), np.int32([0]), ("car",), 3840, 2160)
    for _ in range(50):
        frame = Frame.from_array(np.zeros((2160, 3840), np.uint8))
        frames.add(frame)
        inbox.put("door", Event("track_began", 0, sighting=Sighting(frame, found, 0)))
    del frame
    assert (len(frames), len(inbox), inbox.dropped_snapshots) == (4, 50, 46)
    inbox.draw(60)
    assert not frames and [bool(each.jpeg) for each in inbox.batch()] == [True] * 4 + [False] * 46
    assert inbox.batch()[-1].record["box"] == [0, 0, 9, 9]
    for _ in range(MOST_EVENTS):
        inbox.put("door", Event("camera_lost", 0))
    assert (len(inbox), inbox.dropped) == (MOST_EVENTS, 50)


def test_refusals_are_named_and_not_taken_for_deliveries(path, tmp_path, caplog):
    with Broker(tmp_path) as broker, broker.subscriber() as messages, webhook(307) as moved, webhook(None) as hung:
        failing = {
            "refuses the connection: Not authorized": {"url": broker.url.replace("hunter2", "hunter2x")},
            "refuses the event: Not authorized": {"url": broker.url, "topic": "private"},
            "307": {"url": moved.url.replace("//", "//me:hunter2@")},
            "no answer in time": {"url": hung.url, "timeout": 0.2},
            "closed|reset": {"url": f"http://127.0.0.1:{broker.port}/hunter2"},
        }
        with journal_at(path, *failing.values(), {"url": broker.url, "mqtt_version": "3.1.1"}) as journal:
            put(journal)
            wait_until(lambda: messages and all(errors(journal)[:-1]))
            for words, receiver in zip(failing, journal.status()["receivers"]):
                assert any(word in receiver["error"] for word in words.split("|")) and receiver["behind"] == 1
    assert {request[0] for request in moved.requests} == {"/"} and "hunter2" not in caplog.text
    assert base64.b64decode(moved.requests[0][1]["Authorization"].split()[1]) == b"me:hunter2"


def test_a_snapshot_over_the_brokers_limit_holds_nothing_up(path, tmp_path):
    with Broker(tmp_path, settings="max_packet_size 2000") as broker, broker.subscriber() as messages:
        receiver = {"url": broker.url, "attach_snapshot": True}
        with store_at(path, receivers=[{"name": "0", **receiver}]) as store:
            store.write([new(jpeg=bytes(size)) for size in range(1300, 1400, 3)] + [new("x" * 2000)])
        with journal_at(path, receiver) as journal:
            wait_until(lambda: len(messages) == 34 and errors(journal)[0], what=journal.status)
            assert "limit of 2000 bytes" in errors(journal)[0]
    assert "snapshot_base64" in messages[0] and "snapshot_base64" not in messages[-1]


def test_a_limit_that_the_broker_does_not_announce_can_be_guessed_from_the_error(path, tmp_path):
    with Broker(tmp_path, settings="message_size_limit 1000") as broker:
        receiver = {"url": broker.url, "attach_snapshot": True}
        with store_at(path, receivers=[{"name": "0", **receiver}]) as store:
            store.write([new(jpeg=bytes(3000))])
        with journal_at(path, receiver) as journal:
            assert "the event of 41" in wait_until(lambda: errors(journal)[0])


def test_a_broker_that_acknowledges_nothing_is_named(path, tmp_path):
    with Broker(tmp_path, settings="max_qos 0") as broker, journal_at(path, {"url": broker.url}) as journal:
        put(journal)
        assert "QoS 0" in wait_until(lambda: errors(journal)[0])


def test_the_brokers_keep_alive_is_used(path, tmp_path):
    with Broker(tmp_path, settings="max_keepalive 2\nlog_type all") as broker, journal_at(path, {"url": broker.url}):
        wait_until(lambda: "PINGREQ" in (tmp_path / "mosquitto.log").read_text(), 20)


def test_certificates_are_checked(path, tmp_path, monkeypatch):
    pem = tmp_path / "both.pem"
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    pem.write_text(run(find_program("openssl"), *request.split(), "-keyout", "/dev/stdout"))
    with Broker(tmp_path, pem) as broker, broker.subscriber() as messages, webhook(certificate=pem) as hook:
        urls = [broker.url.replace("mqtt", "mqtts").replace(str(broker.port), str(broker.tls_port)), hook.url]
        with journal_at(path, *({"url": url} for url in urls)) as journal:
            put(journal)
            wait_until(lambda: all("certificate verify failed" in str(error) for error in errors(journal)))
        assert not messages and not hook.events
        with journal_at(path, *({"url": url, "verify_tls": False} for url in urls)) as journal:
            wait_until(lambda: all(each["delivered"] for each in journal.status()["receivers"]))
        monkeypatch.setenv(ssl.get_default_verify_paths().openssl_cafile_env, str(pem))
        with journal_at(path, *({"url": url} for url in urls)) as journal:
            put(journal)
            wait_until(lambda: len(messages) == len(hook.events) == 2)


@pytest.mark.parametrize(
    ("receiver", "named"),
    [
        ({"url": "ftp://me:hunter2@host"}, "must start with"),
        ({"url": "hunter2"}, "must start with"),
        ({"url": "mqtt://me:hunter2@"}, "like mqtt://"),
        ({"url": "http://host/\nhunter2"}, "one line"),
        ({"url": "mqtt://host/hunter2"}, "'topic'"),
        ({"url": "mqtt://host", "topic": "a/#"}, "no . or #"),
        ({"url": "mqtt://host", "headers": {"A": "hunter2"}}, "not for MQTT"),
        ({"url": "http://host", "headers": {"A": "hunter2\r\nB: c"}}, "one line"),
        ({"url": "http://host", "headers": {"Authorization: hunter2": None}}, "headers"),
        ({"url": "http://host", "headers": {"Content-Length": 0}}, "itself"),
        ({"url": "http://host", "kinds": ["zone_enter"]}, "zone_entered"),
    ],
)
def test_bad_receivers_are_named_without_their_secrets(receiver, named):
    with pytest.raises(SettingsError, match=named) as caught:
        EventSettings.parse({"receivers": [{"name": "a", **receiver}]})
    assert "hunter2" not in str(caught.value)


def test_settings(monkeypatch):
    ports = {"mqtt://a": 1883, "MQTTS://me:1@a/": 8883, "mqtt://[::1]": 1883, "mqtt://a:80": 80, "https://a/b:1": 443}
    assert {url: ReceiverSettings(name="a", url=url).address.port for url in ports} == ports
    monkeypatch.setenv("GRIDSIGHT_EVENTS", '{"receivers": [{"name": "a", "url": "http://a/hunter2"}]}')
    assert load_settings().events.receivers and "hunter2" not in repr(load_settings())
    with pytest.raises(SettingsError, match="name of its own"):
        EventSettings.parse({"receivers": [{"name": "a", "url": "http://a"}] * 2})
