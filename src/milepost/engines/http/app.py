"""What every engine's server does: it asks for its token, reads JSON, and answers faults in JSON."""

import hmac
import traceback
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from socket import socket
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError
from pydantic_core import from_json, to_json

from milepost.engines.http.wire import (
    Body,
    describe_problem,
)
from milepost.runtime.workers import TOKEN_VARIABLE

MAX_BODY_BYTES = 128 * 2**20
OPEN_PATHS = ("/health", "/health_generate")
_BACKLOG = 4096
"""Connections that may arrive during one forward pass. Linux by default allows no more."""


@asynccontextmanager
async def serving_routes(routes: Sequence[web.RouteDef], listener: socket, token: str) -> AsyncIterator[None]:
    authorization = f"Bearer {token}".encode()

    @web.middleware
    async def authorize(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path not in OPEN_PATHS and not hmac.compare_digest(given, authorization):
            raise web.HTTPUnauthorized(
                text=f'send the header "Authorization: Bearer TOKEN", with the server\'s {TOKEN_VARIABLE} '
                "or else the token that it printed at its start",
                headers={"WWW-Authenticate": "Bearer"},
            )
        return await handler(request)

    app = web.Application(middlewares=[_errors_as_json, authorize], client_max_size=MAX_BODY_BYTES)
    app.add_routes(routes)
    # A client that disconnects cancels its handler, and that aborts its requests.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        yield
    finally:
        await runner.cleanup()


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPError as error:
        error.body, error.content_type = to_json({"error": {"message": error.text}}), "application/json"
        raise
    except Exception as error:
        traceback.print_exc()
        return json_reply({"error": {"message": describe_fault(error)}}, status=500)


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


def json_reply(content: object, status: int = 200) -> web.Response:
    return web.Response(body=to_json(content), status=status, content_type="application/json")


def describe_fault(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
