import asyncio
import random

import pytest

from milepost.engines.router import Demand, Room, Router


def opened(*capacities):
    router = Router(len(capacities))
    for engine, capacity in enumerate(capacities):
        router.open(engine, Room(*capacity))
    return router


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


class Sessions:
    """A placed group, whose sessions each run until they are told to end."""

    def __init__(self, router, demand):
        self.router, self.demand, self.placement = router, demand, router.place(demand)
        self.running = []
        self.tasks = [asyncio.create_task(self._run()) for _ in range(demand.sessions)]

    @property
    def engine(self):
        return self.placement.lane.index

    async def _run(self):
        async with self.router.session(self.placement):
            self.running.append(end := asyncio.Event())
            await end.wait()

    def end_one(self):
        self.running.pop().set()


def test_new_groups_go_to_the_least_loaded_engine():
    router = opened((8, 1000), (16, 1000))
    placements = [router.place(Demand(4, 10, 10)) for _ in range(5)]
    assert [placement.lane.index for placement in placements] == [0, 1, 1, 0, 1]
    router.release(placements[0])
    router.release(placements[3])
    assert router.place(Demand(4, 10, 10)).lane.index == 0


def test_a_finished_session_frees_its_slot_while_its_group_goes_on():
    async def scenario():
        router = opened((4, 1000))
        first = Sessions(router, Demand(4, 10, 10))
        vacancy = asyncio.create_task(router.vacancy(first.demand))
        await settle()
        assert not vacancy.done()
        first.end_one()
        await vacancy
        second = Sessions(router, first.demand)
        for ended in range(1, 4):
            await settle()
            assert (len(first.running), len(second.running)) == (4 - ended, ended)
            first.end_one()

    asyncio.run(scenario())


def test_cache_room_is_reserved_before_a_long_session_starts_and_a_prompt_counts_once():
    async def scenario():
        router = opened((100, 1000))
        group = Sessions(router, Demand(8, 400, 200))
        await settle()
        assert len(group.running) == 3
        oversized = Sessions(opened((100, 1000)), Demand(2, 900, 900))
        await settle()
        assert len(oversized.running) == 1

    asyncio.run(scenario())


def test_activity_is_averaged_over_time_and_engines(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("milepost.engines.router.monotonic", lambda: clock[0])

    async def scenario():
        router = opened((4, 1000), (4, 1000))
        clock[0] = 1
        group = Sessions(router, Demand(3, 1, 1))
        await settle()
        clock[0] = 3
        group.end_one()
        await settle()
        clock[0] = 7
        return router.activity()

    assert asyncio.run(scenario()) == (7, 2 * 3 + 4 * 2, 1 + 6 / 2)


@pytest.mark.parametrize("seed", range(30))
def test_capacities_hold_groups_stay_put_and_every_session_runs(seed):
    rng = random.Random(seed)
    capacities = [(rng.randint(1, 12), rng.randint(100, 900)) for _ in range(rng.randint(1, 4))]
    outages = seed % 2

    async def scenario():
        router, groups, homes, down = opened(*capacities), [], {}, set()
        for turn in range(5000):
            action = rng.random()
            if action < 0.15 and turn < 150:
                groups.append(
                    Sessions(router, Demand(rng.randint(1, 6), rng.randint(1, 50), rng.randint(1, 50)))
                )
                homes[groups[-1]] = groups[-1].engine
            elif action < 0.2 and outages:
                engine = rng.randrange(len(capacities))
                down ^= {engine}
                router.close(engine) if engine in down else router.open(engine, Room(*capacities[engine]))
            elif active := [group for group in groups if group.running]:
                rng.choice(active).end_one()
            await settle()

            for group in [group for group in groups if all(task.done() for task in group.tasks)]:
                router.release(group.placement)
                groups.remove(group)
            if len(down) < len(capacities):
                assert not any(group.engine in down for group in groups)
            if not outages:
                assert all(group.engine == homes[group] for group in groups)
                for engine, (slots, tokens) in enumerate(capacities):
                    here = [(g.demand, len(g.running)) for g in groups if g.engine == engine and g.running]
                    assert sum(count for _, count in here) <= slots
                    assert sum(d.shared_tokens + count * d.session_tokens for d, count in here) <= tokens
            if turn >= 150 and not groups:
                break
        assert not groups
        assert all(lane.taken == lane.promised == (0, 0) for lane in router._lanes)

    asyncio.run(scenario())
