"""What Milepost's own servers have in common: a socket, a token, and faults that are answered in JSON."""

import hmac
import socket
import traceback
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic_core import to_json

from milepost.errors import InputError
from milepost.runtime.workers import TOKEN_VARIABLE

MAX_BODY_BYTES = 128 * 2**20
HEALTH_PATHS = ("/health", "/health_generate")
_BACKLOG = 4096
"""Connections that may arrive during one forward pass. Linux by default allows no more."""


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise InputError(f"--port is {port}, but must be from 0 to 65535.")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on --host {host!r} at --port {port}: {error}") from error


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@asynccontextmanager
async def serving_routes(
    routes: Sequence[web.RouteDef],
    listener: socket.socket,
    token: str,
    open_paths: Collection[str] = HEALTH_PATHS,
) -> AsyncIterator[None]:
    authorization = f"Bearer {token}".encode()

    @web.middleware
    async def authorize(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path not in open_paths and not hmac.compare_digest(given, authorization):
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


def json_reply(content: object, status: int = 200) -> web.Response:
    return web.Response(body=to_json(content), status=status, content_type="application/json")


def describe_fault(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
