"""The web page: plain files, which hold no data and so need no key."""

from __future__ import annotations

from pathlib import Path

from fastapi import APIRouter, Request, Response

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parent
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache", "Referrer-Policy": "same-origin"}
FILES = {
    "/" if file.name == "index.html" else f"/web/{file.name}": (file.read_bytes(), _TYPES[file.suffix])
    for file in _FOLDER.iterdir()
    if file.suffix in _TYPES
}


async def page(request: Request) -> Response:
    content, kind = FILES[request.scope["path"]]
    return Response(content, headers=_HEADERS, media_type=kind)


for _path in FILES:
    router.add_api_route(_path, page, methods=["GET", "HEAD"])
