"""When points are measured, and in what order: the part that all modes share."""

import asyncio
from collections.abc import Sequence
from typing import Protocol, Self

from milepost.config import EvalConfig
from milepost.errors import RunError
from milepost.evaluation.deadline import Deadline
from milepost.evaluation.report import Report
from milepost.evaluation.results import NotMeasured, Result, Skipped

_MAX_WAITING = 2


class Measure(Protocol):
    """The part that differs by mode. `hold_weights` and `run` raise NotMeasured to skip the point."""

    in_background: bool

    @property
    def names(self) -> Sequence[str]:
        """A skipped point gets a row for each."""

    async def hold_weights(self, step: int) -> None:
        """Keeps what `run` will need of the trainer's present weights."""

    async def run(self, step: int, deadline: Deadline) -> list[Result]:
        """Called for one step at a time, in rising order."""

    async def close(self) -> None:
        """Lets go of all that is still held."""


class Evaluator:
    """An async context manager. Leaving it cancels the points that `finish` has not waited for."""

    def __init__(self, measure: Measure, config: EvalConfig, steps: int, report: Report) -> None:
        self._measure, self._config, self._steps, self._report = measure, config, steps, report
        self._trainer_step = 0
        self._has_started = False
        self._pending: dict[int, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()  # First come, first served.
        self._failed_write: RunError | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for point in self._pending.values():
            point.cancel()
        try:
            outcomes = await asyncio.gather(*self._pending.values(), return_exceptions=True)
        finally:
            await self._measure.close()
        for outcome in outcomes:
            if isinstance(outcome, Exception) and error_type is None:
                raise outcome

    async def after_step(self, step: int) -> None:
        """Call at the starting step and after each step. The weights must hold still until it returns."""
        self._trainer_step = step
        self._collect_ended()
        if not self._has_started:
            self._has_started = True
            self._skip_interrupted(step)
        if self.is_due(step):
            await self._start(step)

    async def finish(self) -> None:
        while self._pending:
            self._report.waiting_for(list(self._pending))
            await asyncio.wait(self._pending.values(), return_when=asyncio.FIRST_COMPLETED)
            self._collect_ended()

    def is_due(self, step: int) -> bool:
        return self._config.is_due(step, self._steps)

    async def _start(self, step: int) -> None:
        try:
            self._check_backlog(step)
            await self._measure.hold_weights(step)
        except NotMeasured as reason:
            self._record(step, self._all_skipped(str(reason)))
            return
        if self._measure.in_background:
            self._pending[step] = asyncio.create_task(self._evaluate(step))
        else:
            self._report.waiting_for([step])
            await self._evaluate(step)

    def _check_backlog(self, step: int) -> None:
        waiting = len(self._pending) - 1
        if waiting >= _MAX_WAITING and step != self._steps:
            raise NotMeasured(
                f"Evaluation is slower than training: step {min(self._pending)} is still being measured, "
                f"and {waiting} more points wait. Raise eval.every."
            )

    async def _evaluate(self, step: int) -> None:
        async with self._turn:
            try:
                results = await self._measure.run(step, Deadline(self._config.timeout_s))
            except NotMeasured as reason:
                results = self._all_skipped(str(reason))
            self._record(step, results)

    def _collect_ended(self) -> None:
        """Raises what went wrong in the background, such as a row that could not be written."""
        for step in [step for step, point in self._pending.items() if point.done()]:
            self._pending.pop(step).result()

    def _skip_interrupted(self, resumed_step: int) -> None:
        rows = [row for row in self._report.earlier if row["step"] <= resumed_step]
        recorded = {row["step"] for row in rows}
        # Not the last row of any kind: a skip for backlog is written ahead of the points that wait.
        last_measured = max((row["step"] for row in rows if "skipped" not in row), default=0)
        for step in range(last_measured, resumed_step):
            if self.is_due(step) and step not in recorded:
                self._record(step, self._all_skipped("The run was interrupted before this was measured."))

    def _all_skipped(self, reason: str) -> list[Result]:
        return [Skipped(name, reason) for name in self._measure.names]

    def _record(self, step: int, results: Sequence[Result]) -> None:
        # A later row would be joined to the torn one, and would hide from a resume that a point is missing.
        if self._failed_write:
            raise self._failed_write
        try:
            self._report.point(
                step, results, lag_steps=self._trainer_step - step, is_last=step == self._steps
            )
        except RunError as error:
            self._failed_write = error
            raise
