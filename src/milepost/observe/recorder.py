"""Tells the run folder and the terminal what happened, so that the loop need not."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from milepost.observe.metrics import Metrics, mean_reward, step_metrics, step_warnings
from milepost.observe.progress import Progress
from milepost.observe.run_folder import RunFolder
from milepost.schedule import Lesson
from milepost.trace import Group


class Recorder:
    def __init__(self, folder: RunFolder, progress: Progress, exact: bool) -> None:
        self.folder, self.progress, self._exact = folder, progress, exact
        self._times: Metrics = {}
        self._step_began: float | None = None
        self._had_gradient = False

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """Times one part of the step under way. The first part starts the step's clock."""
        self.progress.phase(part)
        began = time.perf_counter()
        self._step_began = self._step_began or began
        yield
        self._times[f"time/{part}"] = time.perf_counter() - began

    def step(self, step: int, groups: Sequence[Group], lesson: Lesson) -> None:
        self.folder.write_samples(step, groups, lesson.advantages)
        metrics: Metrics = {"step": step, **step_metrics(step - 1, groups, lesson), **self._times}
        assert self._step_began is not None
        metrics["time/step"], self._step_began = time.perf_counter() - self._step_began, None
        self.folder.write_metrics(metrics)
        self.progress.step(metrics)
        for warning in step_warnings(groups, lesson, metrics, self._exact):
            self.progress.warn(f"step {step}: {warning}")
        self._had_gradient |= any(
            share.update.applied and share.update.grad_norm > 0 for share in lesson.shares
        )
        if not self._had_gradient and lesson.shares and metrics["reward/flat_groups"] == 1:
            self.progress.warn(
                f"step {step}: every group's rewards have been equal, so there has been nothing to learn. "
                f"Check the reward against the replies in {self.folder.path / 'samples'}."
            )

    def finish(self) -> None:
        outcome = (
            "The trained model is" if self._had_gradient else "No step had a gradient. The untrained model is"
        )
        self.progress.note(f"{outcome} in {self.folder.path / 'final'}")

    def evaluation(self, step: int, name: str, groups: Sequence[Group]) -> None:
        episodes = [episode for group in groups for episode in group.episodes]
        reward, scored = mean_reward(episodes), sum(episode.score.reward is not None for episode in episodes)
        self.folder.write_eval(
            {
                "step": step,
                "name": name,
                "reward": reward,
                "n": scored,
                "unscored": len(episodes) - scored,
                "lag_steps": 0,
            }
        )
        self.progress.evaluation(step, reward, episodes)
