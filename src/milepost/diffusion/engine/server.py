"""An engine's process. It takes weights by the routes, and so the transports, of a language model's."""

import asyncio
import os
import sys
from pathlib import Path
from socket import socket

from aiohttp import web
from safetensors import SafetensorError

from milepost import hardware
from milepost.diffusion.blueprint import Blueprint, FlowSettings
from milepost.diffusion.coders import Coders
from milepost.diffusion.determinism import computing_as
from milepost.diffusion.engine.engine import FlowEngine, Order
from milepost.diffusion.export import read_trained
from milepost.engines.http.app import read_object, refusing
from milepost.engines.http.weight_routes import WeightRoutes
from milepost.errors import InputError
from milepost.models.network import NamedWeights
from milepost.runtime.http import serving_routes
from milepost.runtime.messages import encode
from milepost.runtime.workers import TOKEN_VARIABLE
from milepost.weights import TransportError
from milepost.weights.delta import Mirror


def serve_inherited(fd: int, settings_json: str) -> None:
    """Serves on a socket that the launcher listens on. A failure to start is the last of the output."""
    settings = FlowSettings.model_validate_json(settings_json)
    try:
        with computing_as(settings.model):
            asyncio.run(_Served(settings).serve(socket(fileno=fd), os.environ[TOKEN_VARIABLE]))
    except InputError as error:
        sys.exit(str(error))


class _Served:
    def __init__(self, settings: FlowSettings) -> None:
        blueprint, device = Blueprint(settings), hardware.choose_device(settings.model)
        self.network = blueprint.build(device)
        self.engine = FlowEngine(self.network, Coders(blueprint, device), settings)

    async def serve(self, listener: socket, token: str) -> None:
        routes = [
            web.get("/health", self._agree),
            web.post("/draw", self._draw),
            web.post("/release_memory_occupation", self._sleep),
            web.post("/resume_memory_occupation", self._agree),
            *WeightRoutes(self, listener.getsockname()[0]).table(),
        ]
        async with serving_routes(routes, listener, token):
            await asyncio.Event().wait()

    async def stop(self, version: int) -> None:
        await self.engine.begin_update()

    def open_mirror(self) -> Mirror:
        return Mirror(None)

    def read_folder(self, folder: Path) -> NamedWeights:
        try:
            return list(read_trained(folder, is_adapter=bool(self.network.adapter)))
        except (InputError, OSError, SafetensorError) as error:
            raise TransportError(str(error)) from error

    async def _draw(self, request: web.Request) -> web.Response:
        with refusing():
            order = Order.model_validate(await read_object(request))
        return web.Response(body=await asyncio.to_thread(encode, await self.engine.draw(order)))

    async def _sleep(self, _: web.Request) -> web.Response:
        await self.engine.sleep()
        return web.Response()

    async def _agree(self, _: web.Request) -> web.Response:
        return web.Response()
