"""Draws a group at a time. New weights come in between two denoising steps, so neither waits for a group."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import ParamSpec, Protocol, TypeVar

import torch
from pydantic import BaseModel, ConfigDict, Field

from milepost.diffusion.blueprint import FlowSettings
from milepost.diffusion.coders import Coders
from milepost.diffusion.engine.denoising import Course, Denoising, Prompted
from milepost.diffusion.model import FlowModel
from milepost.diffusion.trace import Drawn
from milepost.engines.router import Room
from milepost.hardware import make_current
from milepost.models.network import NamedWeights, copy_weights

P = ParamSpec("P")
R = TypeVar("R")
ROOM = Room(sessions=2, tokens=1)
"""A session is a group. One waits behind the one that is drawn, so that the device does not."""


class Order(BaseModel):
    """One group."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    prompt: str
    seeds: list[int] = Field(min_length=1)
    """One for each sample, of 64 bits."""
    is_held_out: bool = False
    """Then no noise is added and no step is kept, as when the pipeline is used."""


class Drawer(Protocol):
    async def draw(self, order: Order) -> list[Drawn]:
        """One for each pass's worth of samples. Cancelling it ends it after the step under way."""


class FlowEngine:
    def __init__(self, model: FlowModel, coders: Coders, settings: FlowSettings) -> None:
        self.model, self._coders, self._config = model, coders, settings.diffusion
        config, is_noisy = settings.diffusion, settings.algorithm.name == "flow_grpo"
        self._training = Course(config.steps, config.noise_level * is_noisy, config.trained_steps)
        self._held_out = Course(config.eval_steps or config.steps)
        self.version = 0
        self._thread = ThreadPoolExecutor(1, "engine", make_current, (model.device,))
        self._turn, self._is_whole = asyncio.Lock(), asyncio.Event()
        self._is_whole.set()

    async def draw(self, order: Order) -> list[Drawn]:
        course, most, drawn = (
            self._held_out if order.is_held_out else self._training,
            self._config.samples_per_pass,
            [],
        )
        async with self._turn:
            prompt, negative = await self._aside(self._encode, order.prompt)
            for start in range(0, len(order.seeds), most):
                seeds = order.seeds[start : start + most]
                denoising = await self._aside(Denoising, self.model, course, prompt, negative, seeds)
                for run_pass in denoising.passes():
                    while self.updating:
                        await self._is_whole.wait()
                    await self._aside(run_pass, self.version)
                drawn.append(await self._aside(denoising.result, self._coders))
        return drawn

    @property
    def updating(self) -> bool:
        return not self._is_whole.is_set()

    async def begin_update(self) -> None:
        """Whatever fails from here on, nothing is sampled until `end_update`."""
        self._is_whole.clear()
        await self._aside(lambda: None)  # After the pass under way. On a GPU, the one stream orders the rest.

    def end_update(self, version: int) -> None:
        self.version = version
        self._is_whole.set()

    async def update_weights(self, version: int, weights: NamedWeights) -> None:
        await self.begin_update()
        await self._aside(copy_weights, weights, self.model.published_weights())
        self.end_update(version)

    async def sleep(self) -> None:
        """It has no cache, so this frees only what its passes took."""
        await self._aside(torch.cuda.empty_cache)

    async def wake(self) -> None:
        pass

    @cached_property
    def _negative(self) -> Prompted | None:
        return (
            Prompted.of(self._config.negative_prompt, self._coders)
            if self.model.design.guidance > 1
            else None
        )

    def _encode(self, prompt: str) -> tuple[Prompted, Prompted | None]:
        return Prompted.of(prompt, self._coders), self._negative

    async def _aside(self, work: Callable[P, R], *arguments: P.args, **keywords: P.kwargs) -> R:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments, **keywords))
