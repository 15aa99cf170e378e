"""The web page's cookie: image tags and event sources cannot send a header."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from gridsight.service.access import SESSION_SECONDS, key_needed
from gridsight.service.state import service_of

router = APIRouter(prefix="/v1/session", tags=["Session"])


@router.post("", status_code=204, summary="Swap the key for a cookie")
async def open_session(request: Request) -> Response:
    access = service_of(request).access
    if not access.has_key(dict(request.headers.raw)):  # or a cookie could renew itself for ever
        raise key_needed()
    reply = Response(status_code=204)
    secure = request.headers.get("origin", "").startswith("https://")
    reply.set_cookie(
        access.cookie_name, access.new_session(), SESSION_SECONDS, secure=secure, httponly=True, samesite="strict"
    )
    return reply


@router.delete("", status_code=204, summary="Make the browser forget the cookie")
async def close_session(request: Request) -> Response:
    reply = Response(status_code=204)
    reply.delete_cookie(service_of(request).access.cookie_name, httponly=True, samesite="strict")
    return reply
