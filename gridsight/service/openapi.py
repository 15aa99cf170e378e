"""Pieces of the OpenAPI document for routes that read and write their own bodies."""

from __future__ import annotations

from typing import Any

from gridsight.service.replies import PROBLEM_TYPE

TEXT, INTEGER, NUMBER, BOOLEAN = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))
FRACTION = {**NUMBER, "minimum": 0, "maximum": 1}
BINARY = {**TEXT, "format": "binary"}


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties}


def array(items: Any, **more: Any) -> dict[str, Any]:
    return {"type": "array", "items": items, **more}


def nullable(schema: Any) -> dict[str, Any]:
    return {"anyOf": [schema, {"type": "null"}]}


def body(description: str, schemas: dict[str, Any]) -> dict[str, Any]:
    """Of a request or a reply; `schemas` is by media type."""
    return {"description": description, "content": {kind: {"schema": schema} for kind, schema in schemas.items()}}


def json_body(description: str, schema: Any) -> dict[str, Any]:
    return body(description, {"application/json": schema})


def query(name: str, schema: Any, description: str) -> dict[str, Any]:
    return {"name": name, "in": "query", "required": False, "schema": schema, "description": description}


def problem(description: str) -> dict[str, Any]:
    return body(description, {PROBLEM_TYPE: record(type=TEXT, title=TEXT, status=INTEGER, detail=TEXT)})
