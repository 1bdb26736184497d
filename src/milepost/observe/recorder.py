"""Tells the run folder and the terminal what happened in a step, so that the loop need not."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from milepost.engines.fleet import Fleet
from milepost.engines.router import Activity
from milepost.observe.metrics import Metrics, step_metrics, step_warnings, training_warnings, without_rollout
from milepost.observe.progress import Progress
from milepost.observe.run_folder import RunFolder
from milepost.schedule.learner import Lesson
from milepost.schedule.ledger import Batch
from milepost.trace import all_equal


class Recorder:
    def __init__(
        self, folder: RunFolder, progress: Progress, fleet: Fleet, exact: bool, is_supervised: bool = False
    ) -> None:
        self._is_supervised = is_supervised
        self.folder, self.progress, self._fleet, self._exact = folder, progress, fleet, exact
        self._times: dict[str, float] = {}
        self._step_began: Activity | None = None
        self._restarts = 0
        self._rewards_have_differed = False

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """Times one part of the step under way. The first part starts the step's clock."""
        self.progress.phase(part)
        self._step_began = self._step_began or self._fleet.router.activity()
        began = time.monotonic()
        try:
            yield
        finally:
            self._times[f"time/{part}"] = time.monotonic() - began

    @contextmanager
    def preparing(self, batch: Batch) -> Iterator[None]:
        """Uses the wait for the trainer to get ready for `step`."""
        task = asyncio.create_task(self.folder.prepare_samples(batch.groups))
        try:
            yield
        finally:
            task.cancel()

    def step(self, step: int, batch: Batch, lesson: Lesson) -> None:
        self.folder.write_samples(step, batch.groups, lesson.advantages)
        metrics: Metrics = {"step": step, **step_metrics(step - 1, batch, lesson)}
        if self._is_supervised:
            metrics = without_rollout(metrics)
        metrics["engines/restarts"], self._restarts = (
            self._fleet.restarts - self._restarts,
            self._fleet.restarts,
        )
        metrics |= self._end_timing()
        self.folder.write_metrics(metrics)
        self.progress.step(metrics)
        for warning in step_warnings(batch, lesson, metrics, self._exact):
            self.progress.warn(f"step {step}: {warning}")
        if "critic/value" in metrics:
            self._watch_the_critic(step, batch)
        elif (
            not lesson.has_learnt
            and lesson.shares
            and "teacher_kl" not in metrics
            and metrics["reward/flat_groups"] == 1
        ):
            self.progress.warn(
                f"step {step}: every group's rewards have been equal, so there has been nothing to learn. "
                f"Check the reward against the replies in {self.folder.path / 'samples'}."
            )

    def _watch_the_critic(self, step: int, batch: Batch) -> None:
        """Its errors give a gradient even where the reward is broken."""
        self._rewards_have_differed |= not all_equal([r for group in batch.groups for r in group.rewards])
        if not self._rewards_have_differed:
            self.progress.warn(
                f"step {step}: all rewards have been equal, so the policy learns only the critic's errors. "
                f"Check the reward against the replies in {self.folder.path / 'samples'}."
            )

    def own_step(self, metrics: Metrics) -> None:
        """Of a user's loop, whose batches and clock are its own."""
        self.folder.write_metrics(metrics)
        self.progress.step(metrics)
        if not metrics["train/loss_tokens"]:
            self.progress.warn(f"step {metrics['step']}: no token was in the loss, so nothing was trained.")
        for warning in training_warnings(metrics, self._exact):
            self.progress.warn(f"step {metrics['step']}: {warning}")

    def finish(self, has_learnt: bool) -> None:
        outcome = "The trained model is" if has_learnt else "No step had a gradient. The untrained model is"
        self.progress.note(f"{outcome} in {self.folder.path / 'final'}")

    def _end_timing(self) -> Metrics:
        """All that depends on the clock is under `time/`, so that the rest of a row can be compared."""
        assert self._step_began
        ends = zip(self._fleet.router.activity(), self._step_began, strict=True)
        passed, self._step_began = Activity(*(end - start for end, start in ends)), None
        return {
            **self._times,
            "time/step": passed.seconds,
            "time/pause": self._fleet.pause_s,
            "time/concurrency": passed.session_seconds / passed.seconds,
            "time/rollout_idle_share": passed.idle_seconds / passed.seconds,
            "time/trainer_idle_share": self._times["time/rollout"] / passed.seconds,
        }
