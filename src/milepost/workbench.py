"""A run's engines and trainer, for a loop of the user's own."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar

from torch import Tensor

from milepost.algorithms.own import EpisodeTokens
from milepost.assembly.run import TextRun
from milepost.assembly.training import assemble_text
from milepost.assembly.workbench import BackgroundRun, for_own_loop
from milepost.config import load_config
from milepost.config.load import Source
from milepost.errors import InputError, RunError
from milepost.observe.metrics import Metrics, failure_warnings, training_metrics
from milepost.observe.run_folder import writing
from milepost.observe.steps import write_model_step
from milepost.runtime import atomic
from milepost.runtime.waiting import cancel_all
from milepost.schedule.accumulator import Accumulator
from milepost.schedule.scheduler import Scheduler
from milepost.sessions.prompts import Prompt
from milepost.trace import Episode, Example, Group

T = TypeVar("T")


class Workbench:
    """Use it in a `with` block. It saves checkpoints as `milepost.train` does, and resumes from them."""

    def __init__(self, config: Source, overrides: Sequence[str] = ()) -> None:
        self._config = for_own_loop(load_config(config, overrides))
        self._attempts = Counter[str]()
        self._opened: TextRun | None = None
        self._steps = self._synced = 0
        self._has_failed_step = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if not (runs := stack.enter_context(assemble_text({"": self._config}, is_workbench=True))):
                raise InputError(f"{self._config.run.dir} holds a finished run. Set run.dir to a new folder.")
            (self._opened,) = runs
            stack.callback(setattr, self, "_opened", None)
            self._steps = self._synced = self._run.first_step - 1
            self._has_failed_step = False
            self._accumulator = Accumulator(self._run.learner, self._warn)
            self._background = stack.enter_context(BackgroundRun(self._run))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def examples(self) -> list[Example]:
        """The config's training data."""
        return self._run.prompts.examples

    @property
    def steps(self) -> int:
        """Those done, which after a resume is not 0."""
        return self._steps

    def sample(self, examples: Sequence[Example]) -> list[Group]:
        """A scored group for each, from the weights of the last `sync`. Asking again draws anew."""
        requests = []
        for prompt in self._run.prompts.of(examples):
            requests.append((prompt, self._attempts[prompt.example.full_id]))
            self._attempts[prompt.example.full_id] += 1
        return self._call(self._sample, requests, may_cancel=True)

    def forward_backward(
        self,
        episodes: Sequence[Episode],
        advantages: Sequence[float | Sequence[float]],
        loss: Callable[[EpisodeTokens], Tensor] | None = None,
    ) -> None:
        """Adds to the next step's gradient. An episode has one advantage, or one for each turn."""
        self._call(self._run.on_trainer_thread, lambda: self._accumulator.add(episodes, advantages, loss))

    def step(self, metrics: Mapping[str, float] | None = None) -> Metrics:
        """Applies the mean gradient over all tokens since the last. Returns its line in `metrics.jsonl`."""
        if self._steps == self._config.run.steps:
            raise InputError(f"All {self._steps} steps are done. Raise run.steps, or set another run.dir.")
        return self._call(self._step, {name: float(own) for name, own in (metrics or {}).items()})

    def sync(self) -> None:
        """Every token sampled after this is drawn by the trainer's weights."""
        self._call(self._sync)

    def save(self, folder: str | PathLike[str]) -> None:
        """Writes the trainer's weights to a new folder, as a Hugging Face model or a PEFT adapter."""
        if (path := Path(folder)).exists():
            raise InputError(f"{path} exists already. Save to a new folder.")

        def write() -> None:
            with writing(path), atomic.new_folder(path) as partial:
                self._run.export(self._run.trainer.snapshot(whole_state=False, copy=False), partial)
                write_model_step(partial, self._steps)

        self._call(self._run.on_trainer_thread, write)

    @property
    def _run(self) -> TextRun:
        if not self._opened:
            raise RuntimeError("A Workbench works only inside its `with` block.")
        return self._opened

    def _call(
        self, work: Callable[..., Coroutine[Any, Any, T]], *arguments: Any, may_cancel: bool = False
    ) -> T:
        assert self._run
        if self._has_failed_step:
            raise RunError(
                "A step has failed, and may have changed only some of the weights. "
                "Open a new Workbench, which resumes from the last checkpoint."
            )
        return self._background.call(work(*arguments), may_cancel)

    def _warn(self, text: str) -> None:
        self._run.recorder.progress.warn(text)

    async def _sample(self, requests: list[tuple[Prompt, int]]) -> list[Group]:
        scheduler = self._run.scheduler
        assert isinstance(scheduler, Scheduler)
        sampling = asyncio.create_task(scheduler.rollouts.collect(requests, self._steps, self._synced))
        stalled = asyncio.create_task(self._run.fleet.stalled())
        try:
            await asyncio.wait([sampling, stalled], return_when=asyncio.FIRST_COMPLETED)
            if not sampling.done():
                stalled.result()
                self._warn("The last sync's weights went with the engines, so new ones get the trainer's.")
                await self._sync()
            groups = await sampling
        finally:
            await cancel_all([sampling, stalled])
        for warning in failure_warnings([episode.score for group in groups for episode in group.episodes]):
            self._warn(warning)
        for group in groups:
            scheduler.check_rewards(group)
        return groups

    async def _step(self, users: Mapping[str, float]) -> Metrics:
        run = self._run
        await run.hand_to_trainer()
        run.saver.begin_step()
        try:
            lesson = await run.on_trainer_thread(self._accumulator.step)
        except RunError:
            self._has_failed_step = True
            raise
        row: Metrics = {"step": 0, **training_metrics(self._steps, lesson)}
        if taken := sorted(row.keys() & users.keys()):
            self._warn(f"Your metrics {', '.join(taken)} are not written, since Milepost's have those names.")
        row |= {name: value for name, value in users.items() if name not in row}
        self._steps = row["step"] = self._steps + 1
        self._attempts.clear()
        run.recorder.own_step(row)
        run.saver.end_step(self._steps)
        await run.save_if_due(self._steps)
        return row

    async def _sync(self) -> None:
        if self._synced < self._steps:
            await self._run.update_engines(self._steps)
            self._synced = self._steps
