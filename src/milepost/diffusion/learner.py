"""From scored images, or given ones, to optimizer updates."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from milepost.algorithms.advantages import group_advantages
from milepost.algorithms.algorithm import Columns
from milepost.algorithms.own import OwnAdvantage
from milepost.content import images_in
from milepost.diffusion.trace import DiffusionEpisode, Move, Trajectory, caption_of
from milepost.diffusion.trainer.protocol import FlowTrainer, Outcome, Sampled, Shown, TrainerSettings, Work
from milepost.schedule.learning import Learning, deal
from milepost.schedule.rollouts import sample_seed
from milepost.trace import Episode, Group
from milepost.trainers import Update

_DECAY_RAMP_STEPS = 500
"""With `nft_decay` at 0.5, this is the paper's usual schedule."""


class Share(NamedTuple):
    """The passes of one optimizer update, and what came of them."""

    works: list[Work]
    outcome: Outcome
    update: Update

    @property
    def size(self) -> int:
        """Of the steps of single samples in its loss."""
        return _count(self.works)


class FlowLesson(NamedTuple):
    advantages: dict[str, float]
    """By episode id."""
    shares: list[Share]
    has_learnt: bool


class FlowLearner(Learning[FlowLesson]):
    def __init__(
        self, trainer: FlowTrainer, settings: TrainerSettings, advantage: OwnAdvantage | None
    ) -> None:
        self._trainer, self._settings, self._own_advantage = trainer, settings, advantage
        self._config = settings.flow.diffusion

    def learn(
        self, groups: Sequence[Group], taught: Mapping[str, Columns] | None = None, version: int | None = None
    ) -> FlowLesson:
        is_supervised, shares = self._settings.flow.algorithm.name == "sft", []
        advantages = {} if is_supervised else self._advantages(groups)
        for hand in deal(groups, self._settings.train.updates_per_step):
            episodes = [episode for group in hand for episode in group.episodes]
            works = (
                self._shown(episodes, self._config.prompt_dropout)
                if is_supervised
                else _sampled(episodes, advantages)
            )
            if own := list(works):
                outcome = self._trainer.run(own)
                shares.append(Share(own, outcome, update := self._trainer.step(_count(own))))
                self.watch(update, not update.applied)
        if self._settings.is_averaged:
            self._trainer.follow(self._config.nft_decay * min(((version or 0) + 1) / _DECAY_RAMP_STEPS, 1))
        return FlowLesson(advantages, shares, self.has_learnt)

    def held_out_loss(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Each has the same noise at every step of a run."""
        return {"loss": self._trainer.run(list(self._shown(episodes, 0.0)), has_gradient=False).sums["loss"]}

    def _advantages(self, groups: Sequence[Group]) -> dict[str, float]:
        own = self._own_advantage
        by_turn = own(groups) if own else group_advantages(groups, self._settings.flow.algorithm)
        return {name: turns[0] for name, turns in by_turn.items()}

    def _shown(self, episodes: Sequence[Episode], dropout: float) -> Iterator[Work]:
        size = min(self._config.samples_per_pass, -(-len(episodes) // self._settings.train.ranks))
        for start in range(0, len(episodes), size):
            shown = Shown([], [], [])
            for episode in episodes[start : start + size]:
                noise_seed, lot = (
                    sample_seed(self._settings.flow.seed, episode.id, 0, use) for use in (0, 1)
                )
                shown.prompts.append("" if lot / 2**64 < dropout else caption_of(episode.example))
                shown.frames.append(images_in(episode.example.messages))
                shown.seeds.append(noise_seed)
            yield Work(shown, ones := np.ones(len(shown.seeds), np.float32), ones)


def _sampled(episodes: Sequence[Episode], advantages: Mapping[str, float]) -> Iterator[Work]:
    """A sample without a score stays in its pass, with no weight."""
    scored: dict[Trajectory, dict[int, float]] = {}
    for episode in episodes:
        assert isinstance(episode, DiffusionEpisode)
        if episode.trajectory and episode.id in advantages:
            scored.setdefault(episode.trajectory, {})[episode.row] = advantages[episode.id]
    for trajectory, rows in scored.items():
        first = trajectory.steps[0]
        credit, weights = np.zeros(
            (2, len(first.latents if isinstance(first, Move) else first.clean)), np.float32
        )
        credit[list(rows)], weights[list(rows)] = list(rows.values()), 1
        for step in trajectory.steps:
            yield Work(Sampled(step, trajectory.prompt, trajectory.negative), credit, weights)


def _count(works: Sequence[Work]) -> int:
    return sum(int(work.weights.sum()) for work in works)
