"""A run's parts, and what each of the loop's moves asks of them."""

import asyncio
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AsyncExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from milepost.algorithms.algorithm import Columns
from milepost.assembly.prompts import Prompts
from milepost.assembly.turns import Turns
from milepost.checkpoints import Export
from milepost.checkpoints.saver import Saver
from milepost.engines.fleet import Fleet
from milepost.evaluation import Evaluator
from milepost.models import TokenScores, Wanted
from milepost.observe.recorder import Recorder
from milepost.observe.text_recorder import TextRecorder
from milepost.schedule.learner import Learner, Lesson
from milepost.schedule.learning import L, Learning
from milepost.schedule.ledger import Batch
from milepost.schedule.scheduler import Scheduler
from milepost.schedule.stateless import Stateless
from milepost.teachers import Faculty
from milepost.trace import Group, Trace
from milepost.trainers import Trainable, Trainer

T = TypeVar("T")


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

    async def take_batch(self, version: int) -> Batch:
        await self._hand_to_engines()
        return await self.scheduler.next_batch(version, self.recorder.progress.phase)

    async def prepare(self, batch: Batch) -> dict[str, Columns]:
        """Returns what teachers add to its episodes. A run that fails here can still save its last step."""
        await self.hand_to_trainer()
        return await self._consult_teachers(batch.groups)

    async def learn(self, batch: Batch, taught: Mapping[str, Columns], version: int) -> L:
        self.saver.begin_step()
        with self.recorder.preparing(batch):
            return await self.on_trainer_thread(lambda: self.learner.learn(batch.groups, taught, version))

    async def update_engines(self, version: int) -> None:
        if self.turns:
            await self.turns.make_room_to_receive()
        await self.fleet.update_weights(version, self.trainer.source)

    @contextmanager
    def ending_step(self, step: int, batch: Batch, lesson: L) -> Iterator[None]:
        """The step is done, and can be saved, even if the block fails and no engine hears of it."""
        try:
            yield
        finally:
            self.recorder.step(step, batch, lesson)
            self.saver.end_step(step)

    async def save_if_due(self, step: int) -> None:
        if self.saver.is_due():
            with self.recorder.after_step(step, "checkpoint"):
                await self.saver.save()

    async def evaluate(self, step: int) -> None:
        if not self.evaluator:
            return
        is_due = self.evaluator.is_due(step)
        with self.recorder.after_step(step, "evaluation") if is_due else nullcontext():
            if is_due and self.evaluates_on_fleet:
                await self._hand_to_engines()
            await self.evaluator.after_step(step)

    async def finish_evaluating(self) -> None:
        if self.evaluator:
            await self.evaluator.finish()

    def write_final_model(self) -> None:
        with self.recorder.folder.final() as folder:
            self.export(self.trainer.snapshot(whole_state=False, copy=False), folder)
        self.recorder.finish(self.learner.has_learnt)

    async def hand_to_trainer(self) -> None:
        await self.fleet.release_weights()
        if self.turns:
            await self.turns.to_trainers()

    async def on_trainer_thread(self, work: Callable[[], T]) -> T:
        """So that rollout goes on meanwhile."""
        return await asyncio.wrap_future(self.trainer_thread.submit(work))

    async def _hand_to_engines(self) -> None:
        if self.turns:
            await self.turns.to_engines()

    async def _consult_teachers(self, groups: Sequence[Group]) -> dict[str, Columns]:
        return {}


@dataclass(frozen=True)
class TextRun(Run[Lesson]):
    trainer: Trainer
    learner: Learner
    recorder: TextRecorder
    prompts: Prompts
    faculty: Faculty | None

    async def _consult_teachers(self, groups: Sequence[Group]) -> dict[str, Columns]:
        if not self.faculty:
            return {}

        async def student(traces: Sequence[Trace], wanted: Wanted) -> TokenScores:
            return await self.on_trainer_thread(lambda: self.trainer.forward(traces, wanted=wanted))

        with self.recorder.timing("teacher"):
            episodes = [episode for group in groups for episode in self.learner.algorithm.trained(group)]
            taught = await self.faculty.inputs(episodes, student)
        self.recorder.progress.phase("train")
        return taught
