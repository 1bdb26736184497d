"""Tells the run folder and the terminal what happened in a step, so that the loop need not."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from milepost.config import Config
from milepost.engines.fleet import Fleet
from milepost.engines.router import Activity
from milepost.observe.diagnoses import Diagnoses
from milepost.observe.metrics import Metrics, episode_times, without_rollout
from milepost.observe.progress import Progress
from milepost.observe.run_folder import RunFolder
from milepost.observe.traits import Traits
from milepost.schedule.ledger import Batch
from milepost.trace import Group, Stretch

L = TypeVar("L")


class Recorder(ABC, Generic[L]):
    """`L` is what its run's learner says of a step."""

    def __init__(
        self, folder: RunFolder, progress: Progress, fleet: Fleet, config: Config, traits: Traits
    ) -> None:
        """Once the folder has begun."""
        self.folder, self.progress, self._fleet, self._exact = folder, progress, fleet, traits.is_exact
        self._is_supervised = config.is_supervised
        self._diagnoses = Diagnoses(config, traits, folder.read_metrics(), folder.read_diagnoses())
        self._parts: list[Stretch] = []
        self._times: dict[str, float] = {}
        self._step_began: Activity | None = None
        self._restarts = 0

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """Times one part of the step under way. The first part starts the step's clock."""
        self.progress.phase(part)
        self._step_began = self._step_began or self._fleet.router.activity()
        began, stamp = time.monotonic(), time.time()
        try:
            yield
        finally:
            seconds = self._times[f"time/{part}"] = time.monotonic() - began
            self._parts.append(Stretch(part, stamp, stamp + seconds))

    @contextmanager
    def after_step(self, step: int, part: str) -> Iterator[None]:
        """Times what the trainer waits for between two steps."""
        began = time.time()
        yield
        self.folder.write_timeline(step, [Stretch(part, began, time.time(), (step, step))])

    @contextmanager
    def preparing(self, batch: Batch) -> Iterator[None]:
        """Uses the wait for the trainer to get ready for `step`."""
        task = asyncio.create_task(self._prepare(batch.groups))
        try:
            yield
        finally:
            task.cancel()

    def step(self, step: int, batch: Batch, lesson: L) -> None:
        self._write_samples(step, batch.groups, lesson)
        self._write_timeline(step, batch.groups)
        metrics: Metrics = {"step": step, **self._metrics(step - 1, batch, lesson)}
        if self._is_supervised:
            metrics = without_rollout(metrics)
        metrics["engines/restarts"] = self._fleet.restarts - self._restarts
        self._restarts = self._fleet.restarts
        metrics |= self._end_timing() | episode_times(batch.groups)
        self.folder.write_metrics(metrics)
        self.progress.step(metrics)
        for warning in self._warnings(batch, lesson, metrics):
            self.progress.warn(f"step {step}: {warning}")
        for finding in self._diagnoses.after(metrics):
            self.folder.write_diagnosis({"step": step, **finding._asdict()})
            if finding.text:
                self.progress.diagnose(f"step {step}: {finding.text}")

    def finish(self, has_learnt: bool) -> None:
        outcome = "The trained model is" if has_learnt else "No step had a gradient. The untrained model is"
        self.progress.note(f"{outcome} in {self.folder.path / 'final'}")

    @abstractmethod
    async def _prepare(self, groups: Sequence[Group]) -> None:
        """Some of the work of `_write_samples`. It may be cancelled at any point."""

    @abstractmethod
    def _write_samples(self, step: int, groups: Sequence[Group], lesson: L) -> None: ...

    @abstractmethod
    def _metrics(self, version: int, batch: Batch, lesson: L) -> Metrics: ...

    @abstractmethod
    def _warnings(self, batch: Batch, lesson: L, metrics: Metrics) -> Iterator[str]: ...

    def _write_timeline(self, step: int, groups: Sequence[Group]) -> None:
        parts, self._parts = self._parts, []
        versions = {"update": (step, step)}
        own = [part._replace(versions=versions.get(part.kind, (step - 1, step - 1))) for part in parts]
        self.folder.write_timeline(step, own, groups)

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
