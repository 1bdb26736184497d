"""Keeps the engines fed in the background, and hands the trainer its batches."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, Self

from milepost.errors import naming
from milepost.runtime.waiting import Changes, cancel_all
from milepost.schedule.buffer import Verdict
from milepost.schedule.ledger import Batch, Ledger, Ticket
from milepost.schedule.refusals import Refusals
from milepost.schedule.rollouts import P, Rollouts
from milepost.tasks import RewardHealth
from milepost.trace import Group


class Scheduler(Generic[P]):
    """Runs inside its `async with` block. A failure in the background is raised by `next_batch`."""

    def __init__(
        self,
        ledger: Ledger,
        rollouts: Rollouts[P],
        prompt_at: Callable[[int], tuple[int, P]],
        refusals: Refusals,
        health: Mapping[str, RewardHealth],
    ) -> None:
        """`prompt_at` gives the epoch and prompt at a position. `health` is by dataset."""
        self._ledger, self.rollouts, self._prompt_at = ledger, rollouts, prompt_at
        self._refusals, self._health = refusals, health
        self._changes = Changes()
        self._paused = False
        self._groups: dict[Ticket, asyncio.Task[Group]] = {}
        self._unwatched: dict[Ticket, tuple[Group, Verdict] | None] = {}
        """In the order of admission, with the outcome of those that have finished."""
        self._state = self._snapshot()

    async def __aenter__(self) -> Self:
        self._admission = asyncio.create_task(self._admit())
        return self

    async def __aexit__(self, *exception: object) -> None:
        groups, self._groups = self._groups, {}
        await cancel_all([self._admission, *groups.values()])

    async def next_batch(self, version: int, report: Callable[[str], None]) -> Batch:
        """Call it once trainer and engines hold `version`, which is what lets further groups start."""
        self._changes.check()
        for ticket in self._ledger.advance(version):
            self._groups.pop(ticket).cancel()
            del self._unwatched[ticket]
        self._changes.notify()

        def ready() -> Batch | None:
            report(f"rolling out: {self._ledger.describe()}")
            return self._ledger.take()

        batch = await self._changes.until(ready)
        self._state = self._snapshot()
        return batch

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No group starts, and those that have started go on."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False
            self._changes.notify()

    def check_rewards(self, group: Group) -> None:
        """Raises RunError once its dataset's reward has stopped giving anything to learn from."""
        with naming("dataset", group.dataset):
            self._health[group.dataset].note(episode.score for episode in group.episodes)

    def state(self) -> dict[str, Any]:
        """As of the latest batch, so that a stop in the middle of a rollout leaves no trace in it."""
        return self._state

    def load_state(self, state: dict[str, Any]) -> None:
        self._ledger.load_state(state["ledger"])
        self.rollouts.load_state(state["reply_lengths"])
        self._state = state

    def _snapshot(self) -> dict[str, Any]:
        return {"ledger": self._ledger.state(), "reply_lengths": self.rollouts.state()}

    def _upcoming(self) -> Ticket | None:
        return None if self._paused else self._ledger.upcoming()

    async def _admit(self) -> None:
        """A group starts only when it has a slot, so that waiting for one does not age it."""
        with self._reporting_failure():
            while True:
                ticket = await self._changes.until(self._upcoming)
                epoch, prompt = self._prompt_at(ticket.position)
                await self.rollouts.vacancy(prompt)
                if ticket == self._upcoming():
                    self._ledger.admit(ticket)
                    self._unwatched[ticket] = None
                    self._groups[ticket] = self.rollouts.start(
                        epoch, prompt, ticket.attempt, self._ledger.version
                    )
                    self._groups[ticket].add_done_callback(partial(self._finish, ticket))

    def _finish(self, ticket: Ticket, task: asyncio.Task[Group]) -> None:
        with self._reporting_failure():
            if task.cancelled():
                return
            group = task.result()
            if self._groups.pop(ticket, None):  # Unless it was given up just as it finished.
                self._unwatched[ticket] = group, self._ledger.finish(ticket, group)
                self._watch()
                self._changes.notify()

    def _watch(self) -> None:
        """Not in the order of finishing, where failures and easy prompts bunch up and look like a streak."""
        while outcome := next(iter(self._unwatched.values()), None):
            del self._unwatched[next(iter(self._unwatched))]
            self.check_rewards(outcome[0])
            self._refusals.note(*outcome)

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._changes.fail(error)
