"""An engine's process, as the driver sees it."""

from milepost.diffusion.engine.engine import ROOM, Order
from milepost.diffusion.trace import Drawn
from milepost.engines.http.client import Client
from milepost.engines.process import ServerProcess
from milepost.engines.router import Room
from milepost.runtime.messages import decode


class FlowClient(Client):
    async def draw(self, order: Order) -> list[Drawn]:
        reply = await self.connection.call("/draw", order)
        with self.connection.reading("group"):
            drawn: list[Drawn] = decode(bytearray(reply))
        return drawn


class FlowProcess(ServerProcess[FlowClient]):
    entry, client_type = "milepost.diffusion.engine.server:serve_inherited", FlowClient

    async def room(self) -> Room:
        await self.client.check_health()
        return ROOM
