"""Reads a request's JSON, and refuses what is wrong with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web
from pydantic import ValidationError
from pydantic_core import from_json

from milepost.engines.http.wire import Body, describe_problem


@contextmanager
def refusing(place: str = "") -> Iterator[None]:
    """Only around checks: a ValueError from a running engine is not the caller's fault."""
    try:
        yield
    except ValueError as error:
        problem = describe_problem(error) if isinstance(error, ValidationError) else error
        raise web.HTTPBadRequest(text=f"{place}{problem}") from error


async def _read(request: web.Request) -> bytes:
    try:
        return await request.read()
    except (web.RequestPayloadError, ConnectionError) as error:
        raise web.HTTPBadRequest(text=f"the body cannot be read: {error}") from error


async def read_object(request: web.Request) -> dict[str, Any]:
    with refusing("the body is not valid JSON: "):
        body = from_json(await _read(request))
    if not isinstance(body, dict):
        raise web.HTTPBadRequest(text="the body must be a JSON object")
    return body


async def parse(request: web.Request, kind: type[Body]) -> Body:
    with refusing():
        return kind.model_validate(await read_object(request))
