"""The routes of a served engine. They share its event loop, so each runs between two forward passes."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from socket import socket
from typing import Any

from aiohttp import web

from milepost.engines.http.app import read_object, refusing
from milepost.engines.http.generation import MAX_TEXT_CHARACTERS, Job, accept, split_batch
from milepost.engines.http.loading import ServedModel
from milepost.engines.http.weight_routes import WeightRoutes
from milepost.engines.http.wire import (
    AbortBody,
    ContinueBody,
    DetokenizeBody,
    DetokenizeReply,
    GenerateBody,
    MemoryBody,
    PauseBody,
    ServerInfo,
)
from milepost.runtime.http import HEALTH_PATHS, describe_fault, json_reply, serving_routes

MAX_REQUESTS = 65536
"""Running or waiting."""


@asynccontextmanager
async def serving(model: ServedModel, listener: socket, token: str) -> AsyncIterator[None]:
    routes, weights = _Routes(model), WeightRoutes(model, listener.getsockname()[0])
    table = [
        *(web.get(path, routes.health) for path in HEALTH_PATHS),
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
    try:
        async with serving_routes(table, listener, token):
            yield
    finally:
        await weights.close()


class _Routes:
    def __init__(self, model: ServedModel) -> None:
        self._model, self._engine = model, model.engine
        self._rids: set[str] = set()
        """Taken as a call is accepted, which for a batch is before the engine hears of its members."""

    async def health(self, _: web.Request) -> web.Response:
        if fault := self._engine.fault:
            raise web.HTTPServiceUnavailable(text=f"the engine has stopped sampling: {describe_fault(fault)}")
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
        return json_reply(info)

    async def generate(self, request: web.Request) -> web.Response:
        body = await read_object(request)
        with refusing():
            batch = split_batch(body)
        jobs = self._check_all(batch or [body])
        with self._holding_rids(jobs):
            if batch:
                return json_reply(await asyncio.gather(*(job.answer() for job in jobs)))
            return json_reply(await jobs[0].answer())

    def _check_all(self, members: list[dict[str, Any]]) -> list[Job]:
        jobs, characters = [], 0
        for index, member in enumerate(members):
            with refusing(f"member {index} of the batch: " if len(members) > 1 else ""):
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
        with refusing():
            body = DetokenizeBody.model_validate(await read_object(request))
        decode = partial(
            self._model.pretrained.tokenizer.decode, skip_special_tokens=body.skip_special_tokens
        )
        return json_reply(DetokenizeReply(text=list(map(decode, body.tokens))))

    async def abort(self, request: web.Request) -> web.Response:
        with refusing():
            body = AbortBody.model_validate(await read_object(request))
        for rid in [body.rid] if body.rid else list(self._rids):
            await self._engine.abort(rid)
        return web.Response()

    async def pause(self, request: web.Request) -> web.Response:
        with refusing():
            mode = PauseBody.model_validate(await read_object(request)).mode
        await self._engine.pause()
        if mode == "retract":
            self._engine.retract()
        elif mode == "abort":
            for rid in list(self._rids):
                await self._engine.abort(rid)
        return json_reply({"status": "ok"})

    async def resume(self, request: web.Request) -> web.Response:
        with refusing():
            ContinueBody.model_validate(await read_object(request))
        await self._engine.resume()
        return json_reply({"status": "ok"})

    async def sleep(self, request: web.Request) -> web.Response:
        with refusing():
            MemoryBody.model_validate(await read_object(request))
        await self._engine.sleep()
        return json_reply(None)

    async def wake(self, request: web.Request) -> web.Response:
        with refusing():
            MemoryBody.model_validate(await read_object(request))
        await self._engine.wake()
        return json_reply(None)
