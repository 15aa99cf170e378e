import asyncio
import gzip
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
from starlette.requests import ClientDisconnect

from gridsight.core.errors import BusyError
from gridsight.media.photo_parts import quick_parts_of
from gridsight.service.budget import Budget
from tests.server import serve, wait_until
from tests.service.conftest import detail, photo, start_upload

MB = 1 << 20


@pytest.fixture(scope="module")
def small(box_model):
    limits = {"GRIDSIGHT_MAX_BODY_MB": "8", "GRIDSIGHT_MAX_QUEUED_MB": "4", "GRIDSIGHT_UPLOAD_TIMEOUT": "2"}
    with serve("--model", box_model, "--backend", "cpu", env=limits) as server:
        yield server
        assert "Traceback" not in server.log


def test_the_default_limit_is_checked_before_the_body_is_sent(server):
    with start_upload(server, 64 * MB + 1) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_the_limit_holds_without_a_length_and_after_decompression(small):
    assert "8 MiB" in detail(small.http.post("/v1/detect", content=iter([bytes(MB)] * 9)), 413)
    packed = {"content": gzip.compress(bytes(9 * MB)), "headers": {"Content-Encoding": "gzip"}}
    assert "8 MiB" in detail(small.http.post("/v1/detect", **packed), 413)


def test_a_request_larger_than_the_budget_runs_on_an_idle_server(small):
    assert small.http.post("/v1/detect", content=photo(suffix=".bmp", size=(1600, 1200))).json()["width"] == 1600


def test_a_burst_waits_for_room_to_decode(small):
    image = photo(suffix=".jpg")
    with ThreadPoolExecutor(12) as clients:
        replies = list(clients.map(lambda _: small.http.post("/v1/detect", content=image), range(24)))
    assert {reply.status_code for reply in replies} == {200}


def test_a_full_budget_refuses_until_the_client_vanishes(small):
    with start_upload(small, 8 * MB, bytes(5 * MB)):
        wait_until(lambda: small.metric("gridsight_queued_bytes") > 4 * MB)
        refused = small.http.post("/v1/detect", content=photo())
        assert "max_queued_mb" in detail(refused, 503) and refused.headers["Retry-After"] == "1"
    wait_until(lambda: small.metric("gridsight_queued_bytes") == 0)
    assert small.http.post("/v1/detect", content=photo()).status_code == 200


def test_a_stalled_upload_holds_only_what_it_sent_and_not_for_long(small):
    with start_upload(small, 8 * MB, bytes(MB)) as connection:
        wait_until(lambda: small.metric("gridsight_queued_bytes") > MB)
        assert small.http.post("/v1/detect", content=photo()).status_code == 200
        assert connection.recv(4096).startswith(b"HTTP/1.1 408")
        assert small.metric("gridsight_queued_bytes") == 0


@pytest.mark.parametrize(
    ("history", "admitted"),
    [([0.01] * 999, 200), ([0.124] * 999, 81), ([5] * 3, 32), ([1], 200)],
    ids=["quick", "slow", "very slow", "a slow first batch"],
)
def test_work_that_would_wait_too_long_is_refused_at_once(monkeypatch, history, admitted):
    clock = SimpleNamespace(monotonic=lambda: clock.now, now=0)
    monkeypatch.setattr("gridsight.service.budget.time", clock)

    async def scenario():
        budget, stays, count = Budget(MB, 1000), asyncio.Event().wait, 0
        for seconds_each in history:
            clock.now += 100  # idle time says nothing of the pace
            with budget.share() as share:
                await share.wait_for(1, stays)
                clock.now += seconds_each
        with ExitStack() as queue, suppress(BusyError):
            while count < 200:
                await queue.enter_context(budget.share()).wait_for(1, stays)
                count += 1
        return count

    assert asyncio.run(scenario()) == admitted


def test_only_a_short_jpeg_header_is_read_on_the_event_loop():
    jpeg = photo(suffix=".jpg")
    assert quick_parts_of(jpeg)
    for filler in (b"\xff\xfe\x00\x02" * 1000, b"\xff" * 200_000, (b"\xff\xdb\xff\xff" + bytes(65533)) * 3):
        assert not quick_parts_of(jpeg[:2] + filler + jpeg[2:])
    assert not quick_parts_of(photo()) and not quick_parts_of(jpeg[:100])


def test_work_takes_turns_and_leaves_nothing_behind():
    async def scenario():
        budget, order, stays = Budget(100, 10, patience=30), [], asyncio.Event().wait

        async def request(name, size, disconnected=stays):
            with budget.share() as share:
                await share.wait_for(size, disconnected)
                order.append((name, budget.used))

        with ExitStack() as first:
            await first.enter_context(budget.share()).wait_for(60, stays)
            waiting = asyncio.gather(request("huge", 500), request("small", 1))
            with pytest.raises(ClientDisconnect):
                await request("gone", 50, lambda: asyncio.sleep(0))
            budget.patience = 0.01
            with pytest.raises(BusyError):
                await request("late", 50)
        await waiting
        assert (order, budget.used) == ([("huge", 500), ("small", 1)], 0)

    asyncio.run(scenario())
