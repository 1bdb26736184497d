"""The two modes that roll out held-out sets on engines."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from milepost.config import EvalConfig
from milepost.engines import Engine
from milepost.evaluation.deadline import Deadline
from milepost.evaluation.results import Result
from milepost.evaluation.sets import Sets, measure_sets
from milepost.evaluation.snapshots import Snapshots, read_weights


class Shared:
    """On the rollout engines. Their weights hold still because the loop waits."""

    in_background = False

    def __init__(
        self, sets: Sets, config: EvalConfig, pause: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.names = tuple(sets)
        self._sets, self._config, self._pause = sets, config, pause

    async def hold_weights(self, step: int) -> None:
        pass

    async def run(self, step: int, deadline: Deadline) -> list[Result]:
        with self._pause():
            return await measure_sets(self._sets, self._config, version=step, deadline=deadline)

    async def close(self) -> None:
        pass


class Dedicated:
    """On an engine of its own, which starts with the weights of step 0."""

    in_background = True

    def __init__(self, sets: Sets, config: EvalConfig, snapshots: Snapshots, engine: Engine) -> None:
        self.names = tuple(sets)
        self._sets, self._config, self._snapshots, self._engine = sets, config, snapshots, engine

    async def hold_weights(self, step: int) -> None:
        if step > 0:
            await self._snapshots.take(step)

    async def run(self, step: int, deadline: Deadline) -> list[Result]:
        if step > 0:
            async with self._snapshots.use(step, deadline) as folder:
                await deadline.run("Updating the evaluation engines", lambda: self._load(step, folder))
        return await measure_sets(self._sets, self._config, version=step, deadline=deadline)

    async def close(self) -> None:
        await self._snapshots.close()

    async def _load(self, step: int, folder: Path) -> None:
        await self._engine.update_weights(step, await asyncio.to_thread(read_weights, folder))
