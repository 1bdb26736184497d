"""A run's parts, and the order in which they start and stop."""

import asyncio
import gc
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from milepost.algorithms.algorithm import Columns
from milepost.assembly.prompts import Prompts
from milepost.assembly.turns import Turns
from milepost.checkpoints import Export
from milepost.checkpoints.saver import Saver
from milepost.engines.fleet import Fleet
from milepost.evaluation import Evaluator, Measure
from milepost.models import TokenScores, Wanted
from milepost.observe.recorder import Recorder
from milepost.observe.text_recorder import TextRecorder
from milepost.schedule.learner import Learner, Lesson
from milepost.schedule.learning import L, Learning
from milepost.schedule.scheduler import Scheduler
from milepost.schedule.stateless import Stateless
from milepost.teachers import Faculty
from milepost.trace import Group, Trace
from milepost.trainers import Trainable, Trainer

T = TypeVar("T")


class Sampling(NamedTuple):
    """Where batches come from, and what measures the model. Without rollout, there are no engines."""

    fleet: Fleet
    evaluation_fleet: Fleet | None
    scheduler: Scheduler[Any] | Stateless
    measure: Measure | None


@dataclass(frozen=True)
class Run(Generic[L]):
    adapter: str
    """Its name in `[adapters]`, or else empty."""
    first_step: int
    last_step: int
    fleet: Fleet
    evaluation_fleet: Fleet | None
    scheduler: Scheduler[Any] | Stateless
    device: torch.device
    """This process's."""
    trainer: Trainable
    turns: Turns | None
    """If the engines' caches and the trainers use the same memory."""
    evaluates_on_fleet: bool
    learner: Learning[L]
    trainer_thread: Executor
    evaluator: Evaluator | None
    saver: Saver
    recorder: Recorder[L]
    export: Export
    describe: Callable[[], str]

    async def start(self, running: AsyncExitStack) -> None:
        # First in and so last out: the last checkpoint is taken when nothing else moves.
        await running.enter_async_context(self.saver)
        self.recorder.progress.phase("starting the engines")
        for part in (self.turns, self.fleet, self.evaluation_fleet, self.scheduler, self.evaluator):
            if part:
                await running.enter_async_context(part)
        # Only now, when the engines have taken their memory, can the trainer size its micro-batches.
        if self.turns:
            await self.turns.to_trainers()
        self.recorder.progress.note(await self.on_trainer_thread(self.describe))
        # Or each full collection would walk PyTorch's and transformers' objects, while the engine waits.
        gc.freeze()
        running.callback(gc.unfreeze)
        if self.first_step > 1 or not self.fleet.starts_with_the_model:
            await self.update_engines(self.first_step - 1)

    async def hand_to_engines(self) -> None:
        if self.turns:
            await self.turns.to_engines()

    async def hand_to_trainer(self) -> None:
        await self.fleet.release_weights()
        if self.turns:
            await self.turns.to_trainers()

    async def consult_teachers(self, groups: Sequence[Group]) -> dict[str, Columns]:
        """It changes no state, so a run that loses a teacher can still save its last step."""
        return {}

    async def learn(self, groups: Sequence[Group], taught: Mapping[str, Columns], version: int) -> L:
        return await self.on_trainer_thread(lambda: self.learner.learn(groups, taught, version))

    async def update_engines(self, version: int) -> None:
        if self.turns:
            await self.turns.make_room_to_receive()
        await self.fleet.update_weights(version, self.trainer.source)

    async def evaluate(self, step: int) -> None:
        if self.evaluator:
            if self.evaluates_on_fleet and self.evaluator.is_due(step):
                await self.hand_to_engines()
            await self.evaluator.after_step(step)

    async def on_trainer_thread(self, work: Callable[[], T]) -> T:
        """So that rollout goes on meanwhile."""
        return await asyncio.wrap_future(self.trainer_thread.submit(work))


@dataclass(frozen=True)
class TextRun(Run[Lesson]):
    trainer: Trainer
    learner: Learner
    recorder: TextRecorder
    prompts: Prompts
    faculty: Faculty | None

    async def consult_teachers(self, groups: Sequence[Group]) -> dict[str, Columns]:
        if not self.faculty:
            return {}

        async def student(traces: Sequence[Trace], wanted: Wanted) -> TokenScores:
            return await self.on_trainer_thread(lambda: self.trainer.forward(traces, wanted=wanted))

        with self.recorder.timing("teacher"):
            episodes = [episode for group in groups for episode in self.learner.algorithm.trained(group)]
            taught = await self.faculty.inputs(episodes, student)
        self.recorder.progress.phase("train")
        return taught
