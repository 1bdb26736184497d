"""The routes of a served engine. They share its event loop, so each runs between two forward passes."""

import asyncio
import hmac
import traceback
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from socket import socket
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError
from pydantic_core import from_json, to_json

from milepost.engines.http.generation import MAX_TEXT_CHARACTERS, Job, accept, split_batch
from milepost.engines.http.loading import ServedModel
from milepost.engines.http.weight_routes import WeightRoutes
from milepost.engines.http.wire import (
    AbortBody,
    Body,
    ContinueBody,
    DetokenizeBody,
    DetokenizeReply,
    GenerateBody,
    MemoryBody,
    PauseBody,
    ServerInfo,
    describe_problem,
)
from milepost.runtime.workers import TOKEN_VARIABLE

MAX_BODY_BYTES = 128 * 2**20
MAX_REQUESTS = 65536
"""Running or waiting."""
_BACKLOG = 4096
"""Connections that may arrive during one forward pass. Linux by default allows no more."""
_OPEN_PATHS = ("/health", "/health_generate")


@asynccontextmanager
async def serving(model: ServedModel, listener: socket, token: str) -> AsyncIterator[None]:
    routes, weights = _Routes(model, token), WeightRoutes(model, listener.getsockname()[0], _parse)
    app = web.Application(middlewares=[_errors_as_json, routes.authorize], client_max_size=MAX_BODY_BYTES)
    app.add_routes(
        [
            *(web.get(path, routes.health) for path in _OPEN_PATHS),
            web.get("/model_info", routes.model_info),
            web.post("/generate", routes.generate),
            web.post("/detokenize", routes.detokenize),
            web.post("/abort_request", routes.abort),
            web.post("/pause_generation", routes.pause),
            web.post("/continue_generation", routes.resume),
            web.post("/release_memory_occupation", routes.sleep),
            web.post("/resume_memory_occupation", routes.wake),
            *weights.table(),
        ]
    )
    # A client that disconnects cancels its handler, and that aborts its requests.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        yield
    finally:
        await runner.cleanup()
        await weights.close()


class _Routes:
    def __init__(self, model: ServedModel, token: str) -> None:
        self._model, self._engine = model, model.engine
        self._authorization = f"Bearer {token}".encode()
        self._rids: set[str] = set()
        """Taken as a call is accepted, which for a batch is before the engine hears of its members."""

    @web.middleware
    async def authorize(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path not in _OPEN_PATHS and not hmac.compare_digest(given, self._authorization):
            raise web.HTTPUnauthorized(
                text=f'send the header "Authorization: Bearer TOKEN", with the server\'s {TOKEN_VARIABLE} '
                "or else the token that it printed at its start",
                headers={"WWW-Authenticate": "Bearer"},
            )
        return await handler(request)

    async def health(self, _: web.Request) -> web.Response:
        if fault := self._engine.fault:
            raise web.HTTPServiceUnavailable(text=f"the engine has stopped sampling: {_describe(fault)}")
        return web.Response()

    async def model_info(self, _: web.Request) -> web.Response:
        info = ServerInfo(
            model_path=self._model.pretrained.name,
            weight_version=str(self._engine.version),
            vocab_size=self._model.architecture.vocab_size,
            context_tokens=self._model.architecture.context_tokens,
            cache_tokens=self._engine.cache_tokens,
            max_running_requests=self._model.max_running_requests,
        )
        return _json(info)

    async def generate(self, request: web.Request) -> web.Response:
        body = await _read_object(request)
        with _refusing():
            batch = split_batch(body)
        jobs = self._check_all(batch or [body])
        with self._holding_rids(jobs):
            if batch:
                return _json(await asyncio.gather(*(job.answer() for job in jobs)))
            return _json(await jobs[0].answer())

    def _check_all(self, members: list[dict[str, Any]]) -> list[Job]:
        jobs, characters = [], 0
        for index, member in enumerate(members):
            with _refusing(f"member {index} of the batch: " if len(members) > 1 else ""):
                body = GenerateBody.model_validate(member)
                characters += len(body.text or "")
                if characters > MAX_TEXT_CHARACTERS:
                    raise ValueError(f"one call holds at most {MAX_TEXT_CHARACTERS} characters of text")
                jobs.append(accept(self._model, body))
        return jobs

    @contextmanager
    def _holding_rids(self, jobs: list[Job]) -> Iterator[None]:
        rids = {job.rid for job in jobs}
        if len(rids) < len(jobs) or not rids.isdisjoint(self._rids):
            raise web.HTTPBadRequest(text="each request under way needs a rid of its own")
        if len(self._rids) + len(rids) > MAX_REQUESTS:
            raise web.HTTPTooManyRequests(text=f"at most {MAX_REQUESTS} requests may run or wait at once")
        self._rids |= rids
        try:
            yield
        finally:
            self._rids -= rids

    async def detokenize(self, request: web.Request) -> web.Response:
        with _refusing():
            body = DetokenizeBody.model_validate(await _read_object(request))
        decode = partial(
            self._model.pretrained.tokenizer.decode, skip_special_tokens=body.skip_special_tokens
        )
        return _json(DetokenizeReply(text=list(map(decode, body.tokens))))

    async def abort(self, request: web.Request) -> web.Response:
        with _refusing():
            body = AbortBody.model_validate(await _read_object(request))
        for rid in [body.rid] if body.rid else list(self._rids):
            await self._engine.abort(rid)
        return web.Response()

    async def pause(self, request: web.Request) -> web.Response:
        with _refusing():
            mode = PauseBody.model_validate(await _read_object(request)).mode
        await self._engine.pause()
        if mode == "retract":
            self._engine.retract()
        elif mode == "abort":
            for rid in list(self._rids):
                await self._engine.abort(rid)
        return _json({"status": "ok"})

    async def resume(self, request: web.Request) -> web.Response:
        with _refusing():
            ContinueBody.model_validate(await _read_object(request))
        await self._engine.resume()
        return _json({"status": "ok"})

    async def sleep(self, request: web.Request) -> web.Response:
        with _refusing():
            MemoryBody.model_validate(await _read_object(request))
        await self._engine.sleep()
        return _json(None)

    async def wake(self, request: web.Request) -> web.Response:
        with _refusing():
            MemoryBody.model_validate(await _read_object(request))
        await self._engine.wake()
        return _json(None)


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPError as error:
        error.body, error.content_type = to_json({"error": {"message": error.text}}), "application/json"
        raise
    except Exception as error:
        traceback.print_exc()
        return _json({"error": {"message": _describe(error)}}, status=500)


@contextmanager
def _refusing(place: str = "") -> Iterator[None]:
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


async def _read_object(request: web.Request) -> dict[str, Any]:
    with _refusing("the body is not valid JSON: "):
        body = from_json(await _read(request))
    if not isinstance(body, dict):
        raise web.HTTPBadRequest(text="the body must be a JSON object")
    return body


async def _parse(request: web.Request, kind: type[Body]) -> Body:
    with _refusing():
        return kind.model_validate(await _read_object(request))


def _json(content: object, status: int = 200) -> web.Response:
    return web.Response(body=to_json(content), status=status, content_type="application/json")


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
