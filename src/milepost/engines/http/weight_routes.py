"""The routes that give a served engine new weights."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web

from milepost.engines.http.app import parse
from milepost.engines.http.updates import Served, Updater
from milepost.engines.http.weight_wire import (
    BroadcastBody,
    CommitBody,
    DeltaBody,
    JoinBody,
    LeaveBody,
    ParcelsBody,
    PeersBody,
)
from milepost.engines.http.wire import Body, DiskUpdateBody, UpdateReply
from milepost.weights import TransportError

_Act = Callable[[Any], Awaitable[float | None]]
"""Takes a body. If it ends an update, it returns the pause."""


class WeightRoutes:
    """Calls take turns. Each runs to its end even if its caller leaves, or the engine might stay stopped."""

    def __init__(self, model: Served, address: str) -> None:
        """The engine's end of an update group listens on `address`."""
        self._engine, self._updater, self._address = model.engine, Updater(model), address
        self._turn = asyncio.Lock()

    def table(self) -> list[web.RouteDef]:
        to = self._updater
        routes: list[tuple[str, type[Body], _Act]] = [
            ("/update_weights", ParcelsBody, lambda b: to.from_parcels(b.parcels)),
            (
                "/update_weights_from_disk",
                DiskUpdateBody,
                lambda b: to.from_folder(b.weight_version, b.model_path),
            ),
            ("/update_weights_from_delta", DeltaBody, lambda b: to.from_delta(b.version, Path(b.folder))),
            (
                "/update_weights_from_peers",
                PeersBody,
                lambda b: to.from_peers(b.version, b.group_name, b.arrivals),
            ),
            ("/join_update_group", JoinBody, lambda b: to.join(b.group, b.rank, self._address, b.timeout_s)),
            ("/leave_update_group", LeaveBody, lambda b: to.leave(b.group_name)),
            (
                "/receive_broadcast",
                BroadcastBody,
                lambda b: to.receive_broadcast(b.version, b.group_name, b.buckets),
            ),
            ("/commit_broadcast", CommitBody, lambda b: to.commit(b.version, b.pieces)),
        ]
        return [web.post(path, partial(self._handle, kind, act)) for path, kind, act in routes]

    async def close(self) -> None:
        async with self._turn:
            await self._updater.close()

    async def _handle(self, kind: type[Body], act: _Act, request: web.Request) -> web.Response:
        return await asyncio.shield(self._answer(act, await parse(request, kind)))

    async def _answer(self, act: _Act, body: Body) -> web.Response:
        async with self._turn:
            try:
                paused_s = await act(body)
            except TransportError as error:
                message = f"{self._state()}: {error}"
                refusal = {"success": False, "message": message, "error": {"message": message}}
                return web.json_response(refusal, status=400)
            reply = UpdateReply(message=f"now at version {self._engine.version}", paused_s=paused_s or 0.0)
            return web.json_response(reply.model_dump())

    def _state(self) -> str:
        if self._engine.updating:
            return "nothing is sampled until an update completes"
        return f"the weights are unchanged, at version {self._engine.version}"
