"""The driver's half of a language model's trainer on ranks. It deals out tokens, and collects scores."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from milepost.models import NOTHING_MORE, Architecture, TokenScores, Wanted
from milepost.runtime.calls import Call
from milepost.runtime.workers import Slot
from milepost.trace import Trace
from milepost.trainers.backend import Pass, RankSettings
from milepost.trainers.backends import backend_of
from milepost.trainers.batching import rounds_of, rows_of
from milepost.trainers.held import frozen_parameters
from milepost.trainers.memory import Budget
from milepost.trainers.protocol import Backward, Loss
from milepost.trainers.rank import Rank
from milepost.trainers.ranks import Ranks
from milepost.trainers.routing import total_of
from milepost.trainers.scoring import Scored, in_trace_order, inputs_for
from milepost.trainers.sequence import rows_per_rank, split_targets
from milepost.trainers.sharded_state import ShardedState
from milepost.trainers.snapshots import Position, SavedState
from milepost.weights.shards import Spec


class ShardedTrainer(ShardedState):
    def __init__(
        self, settings: RankSettings, shape: Architecture, slots: Sequence[Slot], threads: int, logs: Path
    ) -> None:
        ranks = Ranks(f"{Rank.__module__}:serve_rank", slots, threads, logs, settings.train.rank_timeout_s)
        super().__init__(ranks, slots, settings.model, settings.train, settings.dtype)
        self._settings, self._shape = settings, backend_of(settings.train).shape_of(shape)
        self._resumed: Position | None = None

    @property
    def budget(self) -> Budget:
        return self._planned_budget.resuming(self._resumed, self._config)

    @cached_property
    def _planned_budget(self) -> Budget:
        return Budget(*map(min, zip(*self._ranks.each(Rank.plan_budget), strict=True)))

    def forward(
        self, traces: Sequence[Trace], *, reference: bool = False, wanted: Wanted = NOTHING_MORE
    ) -> TokenScores:
        if reference and not (self._settings.keep_reference or self._shape.adapter):
            raise ValueError("this trainer keeps no reference model")
        inputs = {} if wanted.ids is None else {"ids": wanted.ids}
        return self._run(Rank.forward, (reference, wanted.top_k), traces, inputs).scores

    def forward_backward(
        self, traces: Sequence[Trace], loss: Loss, inputs: Mapping[str, Tensor], *, has_gradient: bool = True
    ) -> Backward:
        return self._run(Rank.forward_backward, (loss, has_gradient), traces, inputs)

    def position(self) -> Position:
        return Position(self._updates, self.budget.tokens, self.budget.stretched_tokens, self.dtype)

    def restore(self, saved: SavedState) -> None:
        super().restore(saved)
        self._resumed = saved.position

    def _load(self) -> Sequence[Spec]:
        specs, sums = zip(*self._ranks.each(Rank.load, self._settings), strict=True)
        self.starting_checksums: dict[str, int] = {name: part[name] for part in sums for name in part}
        self.description: str | None = self._ranks.each(Rank.describe)[0]
        return list(specs[0])

    def _state_bytes(self) -> int:
        shape = self._shape
        frozen = 0 if shape.adapter else frozen_parameters(shape, self._config)
        trained = shape.adapter_parameters or shape.parameters - frozen
        return 3 * trained * torch.float32.itemsize + frozen * self.dtype.itemsize

    def _run(
        self,
        method: Callable[..., Scored],
        arguments: tuple[object, ...],
        traces: Sequence[Trace],
        inputs: Mapping[str, Tensor],
    ) -> Backward:
        config, budget = self._config, self.budget
        split, stages = config.tensor_ranks * config.sequence_ranks, config.pipeline_ranks
        rounds = rounds_of(
            traces,
            config,
            self._shape,
            split * budget.tokens,
            config.ranks // stages // split,
            split * budget.stretched_tokens,
        )
        passes: list[list[Pass]] = [[] for _ in range(config.ranks // stages)]
        for batches in rounds:
            # FSDP gathers in another order when it recomputes, so a round's ranks all do or none does.
            recompute = budget.recomputes(
                rows_per_rank(max(rows_of(b, self._shape) for b in batches), split), config
            )
            parts = (part for batch in batches for part in split_targets(batch, split))
            for own, part in zip(passes, parts, strict=True):
                own.append(Pass(part, inputs_for(part, inputs), recompute))

        results: list[Scored] = self._ranks.submit(
            [Call(method, (own, *arguments)) for own in passes] * stages
        ).result()
        last_stage = results[-len(passes) :]
        places = [part.batch.places for own in passes for part in own]
        return Backward(
            in_trace_order([result.scores for result in last_stage], places, traces),
            {name: sum(result.sums[name] for result in last_stage) for name in last_stage[0].sums},
            sum(len(batch.tokens) for batches in rounds for batch in batches if len(batch.targets)),
            total_of(result.routing for result in results),
        )
