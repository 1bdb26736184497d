"""A diffusion model's group: drawn as a batch, and scored while its engine draws the next."""

import asyncio
import time
from collections.abc import Sequence
from typing import NamedTuple

from milepost.diffusion.engine.engine import Drawer, Order
from milepost.diffusion.trace import DiffusionEpisode, Drawn, caption_of
from milepost.engines.router import Demand
from milepost.runtime.waiting import results_of
from milepost.schedule.rollouts import Rollout, Round
from milepost.tasks.seat import Played
from milepost.trace import Episode, Example, Score, Trace

_NOT_FINITE = Score(None, failure="The sample is not finite. Lower train.lr, or set model.precision to fp32.")


class Caption(NamedTuple):
    example: Example


class FlowRollout(Rollout[Caption]):
    def _demand(self, prompt: Caption) -> Demand:
        return Demand(sessions=1, shared_tokens=0, session_tokens=0)

    async def _play(self, prompt: Caption, group: Round) -> Sequence[Episode]:
        seeds = [group.seed_of(sample) for sample in range(self.samples_per_prompt)]
        order = Order(prompt=caption_of(prompt.example), seeds=seeds, is_held_out=self.held_out)

        async def draw(engine: Drawer) -> list[Drawn]:
            return await engine.draw(order)

        async with self.fleet.router.session(group.placement):
            began = time.time()
            passes = await self.fleet.on_engine(group.placement, group.id, draw)
        rows = [(drawn, row) for drawn in passes for row in range(len(drawn.pixels))]
        episodes = [
            DiffusionEpisode(
                f"{group.id}/{sample}",
                prompt.example,
                Trace(()),
                text="",
                finish="stop",
                score=Score(None) if drawn.are_finite[row] else _NOT_FINITE,
                pixels=drawn.pixels[row],
                seed=seeds[sample],
                drawn_by=tuple(drawn.versions),
                trajectory=drawn.trajectory,
                row=row,
            )
            for sample, (drawn, row) in enumerate(rows)
        ]
        for episode in episodes:
            group.stopwatch.sampled(episode.id, began, episode.drawn_by)
        scorings = [self._score(Played(episode), group.stopwatch) for episode in episodes]
        return await results_of(list(map(asyncio.create_task, scorings)))
