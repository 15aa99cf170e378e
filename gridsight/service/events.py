"""`/v1/events`: what happened, and how its delivery stands."""

import asyncio
import sqlite3
from typing import Callable, Optional, TypeVar, get_args

from fastapi import APIRouter, Request, Response
from pydantic import AwareDatetime, Field
from starlette.exceptions import HTTPException
from typing_extensions import Annotated

from gridsight.core.errors import BusyError, InputError
from gridsight.pipeline.events.journal import Journal
from gridsight.pipeline.events.store import FILTERS
from gridsight.service import openapi as api
from gridsight.service.replies import json_reply
from gridsight.service.state import service_of
from gridsight.settings.base import Strict
from gridsight.settings.events import Kind

router = APIRouter(prefix="/v1/events", tags=["Events"])
T = TypeVar("T")

_Number = Annotated[int, Field(ge=0, lt=1 << 63)]
_KIND = {**api.TEXT, "enum": list(get_args(Kind))}
_EVENT = api.record(
    **dict.fromkeys(["id", "utc", "camera", "label", "zone", "line", "direction"], api.TEXT),
    **dict.fromkeys(["sequence", "track_id", "frame", "width", "height"], api.INTEGER),
    **dict.fromkeys(["time", "seconds", "confidence"], api.NUMBER),
    kind=_KIND,
    box=api.array(api.NUMBER),
    snapshot=api.nullable(api.TEXT),
)
_RECEIVER = api.record(
    **dict.fromkeys(["name", "protocol", "state"], api.TEXT),
    **dict.fromkeys(["behind", "delivered", "failures", "lost"], api.INTEGER),
    error=api.nullable(api.TEXT),
)
_STATUS = api.record(
    enabled=api.BOOLEAN,
    **dict.fromkeys(["stored", "bytes", "waiting", "dropped", "dropped_snapshots"], api.INTEGER),
    error=api.nullable(api.TEXT),
    receivers=api.array(_RECEIVER),
)
_PARAMETERS = [
    *(api.query(name, api.TEXT, f"Only those of this {name}.") for name in ("camera", "label", "zone", "line")),
    api.query("kind", _KIND, "Only those of this kind."),
    api.query("track_id", api.INTEGER, "Only those of this track."),
    api.query("since", api.TEXT, "From this time on, such as 2026-05-01T08:00:00Z."),
    api.query("until", api.TEXT, "Before this time."),
    api.query("before", api.INTEGER, "Below this sequence number."),
    api.query("after", api.INTEGER, "Above this sequence number, and oldest first."),
    api.query("limit", api.INTEGER, "1 to 1000; by default 100."),
]


class _Query(Strict):
    camera: Optional[str] = None
    kind: Optional[Kind] = None
    label: Optional[str] = None
    zone: Optional[str] = None
    line: Optional[str] = None
    track_id: Optional[_Number] = None
    since: Optional[AwareDatetime] = None
    until: Optional[AwareDatetime] = None
    before: Optional[_Number] = None
    after: Optional[_Number] = None
    limit: int = Field(default=100, ge=1, le=1000)


@router.get(
    "",
    summary="Stored events, newest first",
    openapi_extra={"parameters": _PARAMETERS},
    responses={
        200: api.json_body("", api.record(database=api.TEXT, events=api.array(_EVENT))),
        404: api.problem("Events are off."),
    },
)
async def list_events(request: Request) -> Response:
    store, given = _journal(request).store, request.query_params
    if len(given.multi_items()) > len(given):
        raise InputError("a parameter is repeated; give each once")
    query = _Query.parse(dict(given), "query")
    among = {name: [value] for name, value in query if name in FILTERS and value is not None}
    since, until = (moment.timestamp() if moment else None for moment in (query.since, query.until))
    bounds = {"since": since, "until": until, "before": query.before, "after": query.after}
    events = await _read(lambda: store.find(among, query.limit, query.after is not None, **bounds))
    return json_reply({"database": store.identity, "events": events})


@router.get("/status", summary="The database and the receivers", responses={200: api.json_body("", _STATUS)})
async def events_status(request: Request) -> Response:
    journal = service_of(request).journal
    return json_reply({"enabled": True, **journal.status()} if journal else {"enabled": False})


@router.get(
    "/{id}/snapshot.jpg",
    summary="The best view of an event's object",
    response_class=Response,
    responses={200: api.body("", {"image/jpeg": api.BINARY}), 404: api.problem("There is none.")},
)
async def event_snapshot(request: Request, id: str) -> Response:
    store = _journal(request).store
    jpeg = await _read(lambda: store.snapshot(id))
    if jpeg is None:
        raise HTTPException(404, f"no event with the id '{id}' has a snapshot; it may have been pruned")
    return Response(jpeg, headers={"Cache-Control": "no-store"}, media_type="image/jpeg")


def _journal(request: Request) -> Journal:
    journal = service_of(request).journal
    if journal is None:
        raise HTTPException(404, "events are off; add 'events: {}' to the settings file, or set GRIDSIGHT_EVENTS='{}'")
    return journal


async def _read(read: Callable[[], T]) -> T:
    """On the loop's own threads: a slow disk must not hold up the workers of uploads."""
    try:
        return await asyncio.get_running_loop().run_in_executor(None, read)
    except sqlite3.Error as error:
        raise BusyError(f"the database of events cannot be read ({error}); see {router.prefix}/status") from None
