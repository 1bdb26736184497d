"""The ledger and the default buffer, against a simulated world with a clock."""

import heapq
import json
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from milepost import Buffer, RunError
from milepost.config import ScheduleConfig
from milepost.schedule.ledger import Ledger, Ticket


def finished(ticket, version, is_flat=False):
    return SimpleNamespace(ticket=ticket, version=version, is_flat=is_flat, episodes=())


def make_ledger(batch_size, steps, buffer=Buffer, **settings):
    config = ScheduleConfig(**settings)
    return Ledger(config, buffer(config, batch_size), batch_size, steps)


def admit(ledger, count):
    tickets = []
    while len(tickets) < count and (ticket := ledger.upcoming()):
        ledger.admit(ticket)
        tickets.append(ticket)
    return tickets


class World:
    """Rollout in `slots` places, and a trainer whose step takes one unit of time."""

    def __init__(self, ledger, steps, duration, slots=999, is_flat=lambda ticket: False, version=0):
        self.ledger, self.steps, self.version = ledger, steps, version
        self.duration, self.slots, self.is_flat = duration, slots, is_flat
        self.now, self.events, self.training = 0.0, [], None
        self.running, self.trained, self.verdicts = {}, [], Counter()
        """`trained` has (ticket, staleness)."""
        ledger.advance(version)

    def run(self, check=lambda: None):
        while self.version < self.steps:
            for ticket in admit(self.ledger, self.slots - len(self.running)):
                self.running[ticket] = self.version
                heapq.heappush(self.events, (self.now + self.duration(ticket), ticket))
            if not self.training and (batch := self.ledger.take()):
                self.training = batch
                self.trained += [(group.ticket, self.version - group.version) for group in batch.groups]
                self.verdicts += batch.verdicts
                heapq.heappush(self.events, (self.now + 1, Ticket(-1)))
            check()
            self.now, ticket = heapq.heappop(self.events)
            if ticket == Ticket(-1):
                self.version, self.training = self.version + 1, None
                for overdue in self.ledger.advance(self.version):
                    del self.running[overdue]
            elif ticket in self.running:
                self.ledger.finish(ticket, finished(ticket, self.running.pop(ticket), self.is_flat(ticket)))
        return self

    def positions(self):
        return sorted(ticket.position for ticket, _ in self.trained)


def half_are_slow(ticket):
    return 20 if ticket.position % 2 else 2


def test_slow_prompts_are_waited_for_and_each_is_trained_once_within_the_limit():
    world = World(make_ledger(2, 10, max_staleness=1), 10, half_are_slow).run()
    assert world.positions() == list(range(20))
    assert max(staleness for _, staleness in world.trained) == 1
    assert world.verdicts == {"keep": 20}


@pytest.mark.parametrize("on_stale", ["retry", "discard"])
def test_without_waiting_slow_groups_are_given_up(on_stale):
    def one_is_slow(ticket):
        return 500 if ticket == (3, 0) else 2

    world = World(make_ledger(2, 10, max_staleness=1, on_stale=on_stale), 10, one_is_slow).run()
    assert world.now < 500
    assert world.verdicts["stale"] >= 1
    assert [ticket.attempt for ticket, _ in world.trained if ticket.position == 3] == [1] * (
        on_stale == "retry"
    )


def test_a_straggler_does_not_hold_up_the_trainer_until_its_limit():
    ledger = make_ledger(1, 9, max_staleness=2)
    ledger.advance(0)
    slow, *quick = admit(ledger, 9)
    assert len(quick) == 2
    for version, ticket in enumerate(quick):
        ledger.finish(ticket, finished(ticket, 0))
        assert ledger.take().groups[0].ticket == ticket
        ledger.advance(version + 1)
    for ticket in admit(ledger, 9):
        ledger.finish(ticket, finished(ticket, 2))
    assert ledger.take() is None
    ledger.finish(slow, finished(slow, 0))
    assert ledger.take().groups[0].ticket == slow


def test_a_resume_trains_exactly_the_prompts_that_were_not_trained():
    ledger = make_ledger(2, 4, max_staleness=2)
    ledger.advance(0)
    tickets = admit(ledger, 99)
    assert len(tickets) == 6
    for position in (2, 0, 5):
        ledger.finish(tickets[position], finished(tickets[position], 0))
    assert [group.ticket.position for group in ledger.take().groups] == [0, 2]

    resumed = make_ledger(2, 4, max_staleness=2)
    resumed.load_state(json.loads(json.dumps(ledger.state())))
    assert World(resumed, 4, half_are_slow, version=1).run().positions() == [1, 3, 4, 5, 6, 7]


def fit_into_steps(versions, first_version, batch_size, limit):
    """By trying: each group takes the latest step that it may, and that has room."""
    taken = Counter()
    for began in versions:
        open_steps = [v for v in range(first_version, began + limit + 1) if taken[v] < batch_size]
        if not open_steps:
            return False
        taken[open_steps[-1]] += 1
    return True


@pytest.mark.parametrize("seed", range(300))
def test_the_bounds_hold_and_neither_side_waits_without_need(seed):
    rng = random.Random(seed)
    size, limit, steps, slots = rng.randint(1, 5), rng.randint(0, 4), rng.randint(1, 15), rng.randint(1, 30)
    on_stale, filters = rng.choice(["wait", "wait", "retry", "discard"]), rng.random() < 0.4
    flat = {position for position in range(2000) if rng.random() < 0.3}
    ledger = make_ledger(size, steps, max_staleness=limit, on_stale=on_stale, replace_flat_groups=filters)
    scale = rng.choice([0.1, 1, 5])
    world = World(
        ledger, steps, lambda _: scale * rng.lognormvariate(0, 1.5), slots, lambda t: t.position in flat
    )

    def check():
        held = sorted(entry.version for entry in ledger._held)
        outstanding = len(world.running) + len(held) + size * bool(world.training)
        most = min(limit + 1, steps - world.version) * size
        assert outstanding <= most
        assert outstanding == most or len(world.running) == slots
        if not world.training and len(held) >= size:
            assert on_stale == "wait"
            assert not fit_into_steps([*world.running.values(), *held[size:]], world.version + 1, size, limit)
        owed = {position for position, _ in ledger.state()["owed"]}
        assert owed >= {
            ticket.position for ticket in [*world.running, *(entry.ticket for entry in ledger._held)]
        }
        assert owed.isdisjoint(world.positions())

    world.run(check)
    assert all(0 <= staleness <= limit for _, staleness in world.trained)
    assert len(set(world.positions())) == size * steps
    if on_stale != "discard":
        wanted = [position for position in range(2000) if not (filters and position in flat)]
        assert world.positions() == wanted[: size * steps]
    if on_stale == "wait":
        assert not world.verdicts["stale"]


@pytest.mark.parametrize("seed", range(50))
def test_no_buffer_can_lose_a_prompt_or_train_past_the_limit(seed):
    rng = random.Random(seed)

    class Erratic(Buffer):
        def judge(self, group, staleness):
            return rng.choice(["keep", "keep", "retry", "stale"])

        def choose(self, held, running, version):
            return (
                rng.sample(held, self.batch_size)
                if rng.random() < 0.5
                else super().choose(held, running, version)
            )

    world = World(make_ledger(3, 8, Erratic, max_staleness=2), 8, lambda _: rng.expovariate(0.5), 6).run()
    assert world.positions() == list(range(24))
    assert max(staleness for _, staleness in world.trained) <= 2


@pytest.mark.parametrize(
    ("method", "result", "complaint"),
    [
        ("judge", lambda *_: True, "judge returned True"),
        ("choose", lambda _, held, *__: [held[0]] * 2, "2 different held groups"),
        ("choose", lambda _, held, *__: held[:1], "2 different held groups"),
        ("choose", lambda *_: None, "no further group can arrive"),
    ],
)
def test_a_buffer_that_breaks_its_contract_is_named(method, result, complaint):
    with pytest.raises(RunError, match=f"Mine.*{complaint}"):
        World(make_ledger(2, 3, type("Mine", (Buffer,), {method: result})), 3, half_are_slow).run()
