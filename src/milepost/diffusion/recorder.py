"""The steps and evaluations of a diffusion model's run."""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any
from urllib.parse import quote

import numpy as np

from milepost.diffusion.grids import draw_grid, side_by_side, tiled
from milepost.diffusion.learner import FlowLesson
from milepost.diffusion.trace import DiffusionEpisode, Move
from milepost.diffusion.trainer.protocol import Sampled
from milepost.observe.metrics import (
    Metrics,
    batch_metrics,
    failure_warnings,
    gap_metrics,
    training_warnings,
    update_metrics,
)
from milepost.observe.recorder import Recorder
from milepost.observe.run_folder import RunFolder, writing
from milepost.observe.samples import GRID_SUFFIX, HELD_OUT
from milepost.observe.steps import list_steps, step_name
from milepost.observe.text import json_line
from milepost.runtime import atomic
from milepost.schedule.ledger import Batch
from milepost.trace import Group

_BEFORE_AND_AFTER = f"before-after{GRID_SUFFIX}"


class FlowRecorder(Recorder[FlowLesson]):
    _grid: bytes | None = None
    """Of the step under way, if it was ready before the trainer was."""

    def finish(self, has_learnt: bool) -> None:
        for path in sorted((self.folder.samples / HELD_OUT).glob(f"*/{_BEFORE_AND_AFTER}")):
            self.progress.note(f"Held-out samples before and after are in {path}")
        super().finish(has_learnt)

    async def _prepare(self, groups: Sequence[Group]) -> None:
        if self._saved_episodes:
            self._grid = await asyncio.to_thread(draw_grid, groups)

    def _write_samples(self, step: int, groups: Sequence[Group], lesson: FlowLesson) -> None:
        if not self._saved_episodes:
            return
        rows = tiled(groups)
        tiles = {e.id: [down, across] for down, row in enumerate(rows) for across, e in enumerate(row)}
        lines = (
            json_line(
                _describe(group, episode)
                | {"advantage": lesson.advantages.get(episode.id), "tile": tiles.get(episode.id)}
                | {"grid": [len(rows), max(map(len, rows))]}
            )
            for group in groups
            for episode in group.episodes
            if isinstance(episode, DiffusionEpisode)
        )
        path, grid, self._grid = self.folder.samples / f"{step_name(step)}.jsonl", self._grid, None
        with writing(path):
            self.folder.samples.mkdir(exist_ok=True)
            path.write_bytes(b"".join(islice(lines, self._saved_episodes)))
            atomic.write_file(path.with_suffix(GRID_SUFFIX), grid or draw_grid(groups))

    @property
    def _saved_episodes(self) -> int:
        return 0 if self._is_supervised else self.folder.saved_episodes

    def _metrics(self, version: int, batch: Batch, lesson: FlowLesson) -> Metrics:
        shares, size = lesson.shares, sum(share.size for share in lesson.shares)
        names = shares[0].outcome.sums if shares else ()
        of_training: Metrics = {
            "loss": 0.0,
            **{name: sum(share.outcome.sums[name] for share in shares) / size for name in names},
            **update_metrics([share.update for share in shares]),
            "train/skipped_updates": sum(not share.update.applied for share in shares),
            "train/loss_steps": size,
            **_exactness(version, lesson),
        }
        return batch_metrics(version, batch, of_training)

    def _warnings(self, batch: Batch, lesson: FlowLesson, metrics: Metrics) -> Iterator[str]:
        yield from failure_warnings(batch.scores)
        yield from training_warnings(metrics, self._exact)
        if not lesson.shares:
            yield "no episode was scored, so nothing was trained."


def write_held_out(run: RunFolder, name: str, groups: Sequence[Group]) -> None:
    """Saves a set's grid, and that beside the set's first, which had the same prompts and noise."""
    # With its dots quoted too, no name can lead out of the folder.
    folder = run.samples / HELD_OUT / quote(name, safe="").replace(".", "%2E")
    path = folder / f"{step_name(groups[0].version)}{GRID_SUFFIX}"
    with writing(path):
        folder.mkdir(parents=True, exist_ok=True)
        atomic.write_file(path, draw_grid(groups))
        if (first := next(iter(list_steps(folder, GRID_SUFFIX).values()))) != path:
            atomic.write_file(folder / _BEFORE_AND_AFTER, side_by_side(first, path))


def _describe(group: Group, episode: DiffusionEpisode) -> dict[str, Any]:
    steps = episode.trajectory.steps if episode.trajectory else ()
    return {
        "example_id": episode.example.id,
        "dataset": episode.example.dataset,
        "group_id": group.id,
        "episode_id": episode.id,
        "prompt": episode.prompt,
        "seed": str(episode.seed),  # Most readers of JSON would round a number of 64 bits.
        "reward": episode.score.reward,
        "reward_parts": episode.score.parts,
        "failure": episode.score.failure,
        "logprobs": [float(step.logprobs[episode.row]) for step in steps if isinstance(step, Move)],
        "versions": episode.drawn_by,
    }


def _exactness(version: int, lesson: FlowLesson) -> Metrics:
    gap, drift = [np.empty(0, np.float32)], [np.empty(0, np.float32)]
    for share in lesson.shares:
        for (subject, _, weights), logprobs in zip(share.works, share.outcome.logprobs, strict=False):
            if isinstance(subject, Sampled) and isinstance(move := subject.step, Move):
                drift.append(abs(logprobs - move.logprobs)[weights > 0])
                # Later updates met weights that no engine has seen.
                gap += drift[-1:] * (share is lesson.shares[0] and move.version == version)
    return gap_metrics(np.concatenate(gap), np.concatenate(drift))
