"""The steps of a language model's run."""

from collections.abc import Iterator, Sequence

from milepost.observe.metrics import Metrics, step_metrics, step_warnings, training_warnings
from milepost.observe.recorder import Recorder
from milepost.schedule.learner import Lesson
from milepost.schedule.ledger import Batch
from milepost.trace import Group


class TextRecorder(Recorder[Lesson]):
    def own_step(self, metrics: Metrics) -> None:
        """Of a user's loop, whose batches and clock are its own."""
        self.folder.write_metrics(metrics)
        self.progress.step(metrics)
        if not metrics["train/loss_tokens"]:
            self.progress.warn(f"step {metrics['step']}: no token was in the loss, so nothing was trained.")
        for warning in training_warnings(metrics, self._exact):
            self.progress.warn(f"step {metrics['step']}: {warning}")

    async def _prepare(self, groups: Sequence[Group]) -> None:
        await self.folder.prepare_samples(groups)

    def _write_samples(self, step: int, groups: Sequence[Group], lesson: Lesson) -> None:
        self.folder.write_samples(step, groups, lesson.advantages)

    def _metrics(self, version: int, batch: Batch, lesson: Lesson) -> Metrics:
        return step_metrics(version, batch, lesson)

    def _warnings(self, batch: Batch, lesson: Lesson, metrics: Metrics) -> Iterator[str]:
        return step_warnings(batch, lesson, metrics, self._exact)
