"""The scheduler over a rollout whose groups end when the test says so."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from milepost import Buffer, RunError
from milepost.config import ScheduleConfig
from milepost.schedule.ledger import Ledger
from milepost.schedule.refusals import Refusals
from milepost.schedule.scheduler import Scheduler
from milepost.tasks import RewardHealth
from milepost.trace import Episode, Example, Group, Score, Span, Trace
from tests.support.models import sampled_span

GOOD, FLAT, FAILED = [Score(0.0), Score(1.0)], [Score(1.0)] * 2, [Score(None, failure="KeyError")] * 2


class Groups(dict):
    """By position, a future for each group that has started."""

    def start(self, epoch, position, attempt, version):
        self[position] = asyncio.get_running_loop().create_future()
        return self[position]

    async def end(self, position, scores):
        trace = Trace((sampled_span([9], Span(np.int32([5]))),))
        episodes = tuple(Episode("", Example("", [{}]), trace, "", "stop", score) for score in scores)
        self[position].set_result(Group(str(position), episodes))
        await settle()


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def play(scenario, **settings):
    async def main():
        config, groups = ScheduleConfig(**settings), Groups()
        rollout = SimpleNamespace(start=groups.start, vacancy=lambda _: asyncio.sleep(0), state=dict)
        ledger, refusals = Ledger(config, Buffer(config, 1), 1, steps=9), Refusals(config.max_refused_groups)
        async with Scheduler(ledger, rollout, lambda n: (0, n), refusals, {"": RewardHealth(2)}) as scheduler:

            async def ask(version):
                batch = asyncio.create_task(scheduler.next_batch(version, lambda _: None))
                await settle()
                return batch

            await scenario(scheduler, groups, ask)

    asyncio.run(main())


def test_no_group_starts_during_a_pause_and_those_running_finish():
    async def scenario(scheduler, groups, ask):
        batch = await ask(0)
        with scheduler.paused():
            await groups.end(0, FLAT)
            await groups.end(1, GOOD)
            assert (list(groups), (await batch).groups[0].id) == ([0, 1], "1")
        await settle()
        assert list(groups) == [0, 1, 2]

    play(scenario, max_staleness=1, replace_flat_groups=True)


def test_a_group_that_is_given_up_stops_using_its_engine():
    async def scenario(scheduler, groups, ask):
        await ask(0)
        await groups.end(1, GOOD)
        await ask(1)
        await groups.end(2, GOOD)
        assert not groups[0].done()
        await ask(2)
        assert groups[0].cancelled()

    play(scenario, max_staleness=1, on_stale="discard")


@pytest.mark.parametrize("quick", [FLAT, FAILED])
def test_bad_groups_that_only_finish_together_are_no_streak(quick):
    async def scenario(scheduler, groups, ask):
        batch = await ask(0)
        for position in (1, 3):
            await groups.end(position, quick)
        for position in (0, 2):
            await groups.end(position, GOOD)
        await batch
        for position in (4, 5):
            await groups.end(position, FLAT)
        with pytest.raises(RunError, match="2 groups in a row"):
            await scheduler.next_batch(1, lambda _: None)

    play(scenario, max_staleness=3, replace_flat_groups=True, max_refused_groups=2)
