"""`/docs`: the OpenAPI document as one page, which needs no scripts and no internet."""

from __future__ import annotations

import json
from html import escape
from typing import Any, Iterator

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

router = APIRouter()

_STYLE = """
:root { color-scheme: light dark }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 56rem; margin: 2rem auto; padding: 0 1rem }
details { border: 1px solid #8885; border-radius: 6px; margin: .5rem 0; padding: .5rem 1rem }
summary { cursor: pointer } summary code { font-weight: 600; margin-right: 1rem; overflow-wrap: anywhere }
dt { font-weight: 600; margin-top: .75rem } dd { margin-left: 1rem }
pre { background: #8882; border-radius: 4px; margin: .25rem 0; overflow: auto; padding: .5rem }
"""
_POLICY = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}


@router.get("/docs", include_in_schema=False)
async def reference(request: Request) -> HTMLResponse:
    return HTMLResponse("".join(_page(request.app.openapi())), headers=_POLICY)


def _page(document: dict[str, Any]) -> Iterator[str]:
    yield '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    yield f"<title>gridsight API</title><style>{_STYLE}</style><h1>gridsight API</h1>"
    yield f'<p>{escape(document["info"]["description"])} For tools: <a href="openapi.json">openapi.json</a>.</p>'
    group = None
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            if operation.get("tags") != group:
                group = operation.get("tags")
                yield f"<h2>{escape(', '.join(group or ['Other']))}</h2>"
            yield f"<details><summary><code>{method.upper()} {escape(path)}</code> {escape(operation['summary'])}"
            yield f"</summary><dl>{''.join(_operation(operation, document))}</dl></details>"


def _operation(operation: dict[str, Any], document: dict[str, Any]) -> Iterator[str]:
    entries = {f"{entry['name']} (in the {entry['in']})": entry for entry in operation.get("parameters", [])}
    if "requestBody" in operation:
        entries["Body"] = operation["requestBody"]
    entries.update({f"Reply {status}": reply for status, reply in operation["responses"].items()})
    for title, entry in entries.items():
        yield f"<dt>{escape(title)}</dt><dd>{escape(entry.get('description', ''))}"
        for kind, content in entry.get("content", {}).items():
            outline = json.dumps(_outline(content.get("schema", {}), document), indent=2)
            yield f"<pre>{escape(kind)}: {escape(outline)}</pre>"
        yield "</dd>"


def _outline(schema: dict[str, Any], document: dict[str, Any]) -> Any:
    """The shape of a value, with the names of types in place of values."""
    if "$ref" in schema:
        return _outline(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]], document)
    if "anyOf" in schema:
        return _outline(schema["anyOf"][0], document)
    if "properties" in schema:
        return {name: _outline(value, document) for name, value in schema["properties"].items()}
    if "items" in schema:
        return [_outline(schema["items"], document)] * schema.get("minItems", 1)
    return schema.get("const") or schema.get("format") or schema.get("type", "any")
