"""A run's engines and trainer, for a loop of the user's own."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Self

from torch import Tensor

from milepost.algorithms.own import EpisodeTokens
from milepost.assembly import assemble
from milepost.assembly.workbench import BackgroundRun, for_own_loop
from milepost.config import load_config
from milepost.config.load import Source
from milepost.errors import InputError
from milepost.observe.metrics import Metrics, training_metrics
from milepost.observe.run_folder import writing
from milepost.runtime import atomic
from milepost.schedule.accumulator import Accumulator
from milepost.trace import Episode, Example, Group


class Workbench:
    """Use it in a `with` block. It saves checkpoints as `milepost.train` does, and resumes from them."""

    def __init__(self, config: Source, overrides: Sequence[str] = ()) -> None:
        self._config = for_own_loop(load_config(config, overrides))
        self._attempts = Counter[str]()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if not (runs := stack.enter_context(assemble({"": self._config}, takes_any_prompt=True))):
                raise InputError(f"{self._config.run.dir} holds a finished run. Set run.dir to a new folder.")
            (self._run,) = runs
            self._steps = self._synced = self._run.first_step - 1
            self._accumulator = Accumulator(self._run.learner)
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
        assert self._run.rollouts
        sampling = self._run.rollouts.collect(requests, self._steps, self._synced)
        return self._background.call(sampling, may_cancel=True)

    def forward_backward(
        self,
        episodes: Sequence[Episode],
        advantages: Sequence[float | Sequence[float]],
        loss: Callable[[EpisodeTokens], Tensor] | None = None,
    ) -> None:
        """Adds to the next step's gradient. An episode has one advantage, or one for each turn."""
        adding = self._run.on_trainer_thread(lambda: self._accumulator.add(episodes, advantages, loss))
        self._background.call(adding)

    def step(self, metrics: Mapping[str, float] | None = None) -> Metrics:
        """Applies the mean gradient over all tokens since the last. Returns its line in `metrics.jsonl`."""
        if self._steps == self._config.run.steps:
            raise InputError(f"All {self._steps} steps are done. Raise run.steps, or set another run.dir.")
        return self._background.call(self._step({name: float(own) for name, own in (metrics or {}).items()}))

    def sync(self) -> None:
        """Every token sampled after this is drawn by the trainer's weights."""
        self._background.call(self._sync())

    def save(self, folder: str | PathLike[str]) -> None:
        """Writes the trainer's weights to a new folder, as a Hugging Face model or a PEFT adapter."""
        if (path := Path(folder)).exists():
            raise InputError(f"{path} exists already. Save to a new folder.")

        def write() -> None:
            with writing(path), atomic.new_folder(path) as partial:
                self._run.export(self._run.trainer.snapshot(whole_state=False, copy=False), partial)

        self._background.call(self._run.on_trainer_thread(write))

    async def _step(self, users: Mapping[str, float]) -> Metrics:
        run = self._run
        await run.hand_to_trainer()
        run.saver.begin_step()
        lesson = await run.on_trainer_thread(self._accumulator.step)
        row: Metrics = {"step": 0, **training_metrics(self._steps, lesson), **users}
        self._steps = row["step"] = self._steps + 1
        self._attempts.clear()
        run.recorder.own_step(row)
        run.saver.end_step(self._steps)
        await run.saver.save_if_due()
        return row

    async def _sync(self) -> None:
        if self._synced < self._steps:
            await self._run.update_engines(self._steps)
            self._synced = self._steps
