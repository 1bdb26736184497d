"""The driver's half of a diffusion model's trainer on ranks."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from milepost.diffusion.blueprint import Blueprint
from milepost.diffusion.trainer.protocol import Outcome, TrainerSettings, Work
from milepost.diffusion.trainer.rank import FlowRank
from milepost.runtime.calls import Call
from milepost.runtime.workers import Slot
from milepost.trainers import SavedState
from milepost.trainers.ranks import Ranks
from milepost.trainers.sharded_state import ShardedState
from milepost.weights.shards import Spec


class ShardedFlowTrainer(ShardedState):
    def __init__(
        self, blueprint: Blueprint, settings: TrainerSettings, slots: Sequence[Slot], threads: int, logs: Path
    ) -> None:
        ranks = Ranks(
            f"{FlowRank.__module__}:serve_rank", slots, threads, logs, settings.train.rank_timeout_s
        )
        super().__init__(ranks, slots, settings.flow.model, settings.train, blueprint.dtype)
        self._settings = settings

    def run(self, works: Sequence[Work], has_gradient: bool = True) -> Outcome:
        """Ranks gather weights together, so the last are given passes that count for nothing."""
        ranks = self._config.ranks
        each, idle = -(-len(works) // ranks), works[0]._replace(weights=np.zeros_like(works[0].weights))
        padded = [*works, *[idle] * (each * ranks - len(works))]
        calls = [Call(FlowRank.run, (padded[n * each : (n + 1) * each], has_gradient)) for n in range(ranks)]
        outcomes: list[Outcome] = self._ranks.submit(calls).result()
        sums = {name: sum(outcome.sums[name] for outcome in outcomes) for name in outcomes[0].sums}
        return Outcome(sums, [own for outcome in outcomes for own in outcome.logprobs][: len(works)])

    def follow(self, decay: float) -> None:
        self._ranks.each(FlowRank.follow, decay)

    def restore(self, saved: SavedState) -> None:
        super().restore(saved)
        self._ranks.each(FlowRank.restore_average, saved)

    def _load(self) -> Sequence[Spec]:
        specs: list[Spec] = self._ranks.each(FlowRank.load, self._settings)[0]
        return specs

    def _state_bytes(self) -> int:
        values = sum(spec.nbytes // spec.torch_dtype.itemsize for spec in self.source.specs)
        return (3 + self._settings.is_averaged) * values * torch.float32.itemsize
