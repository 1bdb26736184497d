"""One of an engine's adapters, as if the engine held no other."""

from dataclasses import dataclass, replace

from milepost.engines.native.engine import NativeEngine
from milepost.engines.protocol import Completion, Request
from milepost.models import NamedWeights


@dataclass(frozen=True)
class AdapterView:
    """It cannot sleep, since the cache is the others' too."""

    engine: NativeEngine
    adapter: int

    async def generate(self, request: Request) -> Completion:
        return await self.engine.generate(replace(request, id=self._own(request.id), adapter=self.adapter))

    async def abort(self, request_id: str) -> None:
        await self.engine.abort(self._own(request_id))

    async def update_weights(self, version: int, weights: NamedWeights) -> None:
        await self.engine.update_weights(version, weights, self.adapter)

    async def sleep(self) -> None:
        raise ValueError("an engine with several adapters does not take turns")

    wake = sleep

    def _own(self, request_id: str) -> str:
        return f"adapter {self.adapter}/{request_id}"
