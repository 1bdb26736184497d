"""The driver's half of a trainer on ranks. It deals out tokens, collects scores, and holds no weight."""

import asyncio
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import torch
from torch import Tensor

from milepost.errors import RankLost
from milepost.models import NOTHING_MORE, Architecture, TokenScores, Wanted
from milepost.models.shard_files import FILE_BYTES
from milepost.runtime.calls import Call
from milepost.runtime.workers import Place, Slot
from milepost.trace import Trace
from milepost.trainers.backend import Pass, RankSettings
from milepost.trainers.backends import backend_of
from milepost.trainers.batching import rounds_of, rows_of
from milepost.trainers.held import frozen_parameters
from milepost.trainers.memory import Budget
from milepost.trainers.protocol import Backward, Loss, Snapshot, Update
from milepost.trainers.rank import Rank
from milepost.trainers.ranks import Ranks
from milepost.trainers.routing import total_of
from milepost.trainers.scoring import Scored, in_trace_order, inputs_for
from milepost.trainers.sequence import rows_per_rank, split_targets
from milepost.trainers.snapshots import COPY_SHARE, Position, SavedState
from milepost.weights import Sender
from milepost.weights.shards import Spec

P = ParamSpec("P")
R = TypeVar("R")


class ShardedTrainer:
    """A `Trainer` inside its `with` block. Once a rank is lost, every call raises RankLost."""

    def __init__(
        self, settings: RankSettings, shape: Architecture, slots: Sequence[Slot], threads: int, logs: Path
    ) -> None:
        self._settings, self._config, self._slots = settings, settings.train, slots
        self._shape = backend_of(settings.train).shape_of(shape)
        self._ranks = Ranks(
            f"{Rank.__module__}:serve_rank", slots, threads, logs, settings.train.rank_timeout_s
        )
        self.dtype = settings.dtype
        self._updates, self._snapshots = 0, itertools.count()
        self._resumed: Position | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            ranks = stack.enter_context(self._ranks)
            places = [worker.place for worker in ranks.workers]
            (port,) = ranks.submit([Call(Rank.open_store, (places[0].address,))]).result()
            ranks.submit(
                [Call(Rank.join, (self._settings, n, places, port)) for n in range(len(places))]
            ).result()
            specs, sums = zip(*ranks.each(Rank.load), strict=True)
            self.source = _Source(ranks, places, self._config.replicas, specs[0])
            self.starting_checksums: dict[str, int] = {name: part[name] for part in sums for name in part}
            self.description: str | None = ranks.each(Rank.describe)[0]
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._ranks.__exit__()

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

    def step(self, denominator: float) -> Update:
        update: Update = self._ranks.each(Rank.step, denominator)[0]
        self._updates += update.applied
        return update

    def release_memory(self) -> None:
        self._ranks.each(Rank.release_memory)

    @property
    def lent_bytes(self) -> int:
        each: list[int] = self._ranks.each(Rank.lent_bytes)
        return min(each)

    def sleep(self) -> None:
        self._ranks.each(Rank.sleep)

    def wake(self) -> None:
        self._ranks.each(Rank.wake)

    def position(self) -> Position:
        return Position(self._updates, self.budget.tokens, self.budget.stretched_tokens, self.dtype)

    def can_copy_state(self) -> bool:
        if self._config.optimizer_state == "disk":
            return False
        shape = self._shape
        frozen = 0 if shape.adapter else frozen_parameters(shape, self._config)
        trained = shape.adapter_parameters or shape.parameters - frozen
        size = 3 * trained * torch.float32.itemsize + frozen * self.dtype.itemsize
        most_each = size / len(self._slots) + FILE_BYTES  # Ranks take whole files.
        ranks_at = Counter(place.address for place in self.source.places)
        hosts = {
            place.address: slot.host for place, slot in zip(self.source.places, self._slots, strict=True)
        }
        try:
            return all(
                min(size, ranks_at[address] * most_each) <= COPY_SHARE * host.free_bytes(None)
                for address, host in hosts.items()
            )
        except OSError:  # Its ranks have gone with it, which the next call will explain.
            return False

    def snapshot(self, *, whole_state: bool, copy: bool) -> Snapshot:
        number = next(self._snapshots)
        nbytes = self._ranks.each(Rank.take_snapshot, number, whole_state, copy)[0]
        snapshot = _Snapshot(self._ranks, number, copy, nbytes, torch.float32 if whole_state else self.dtype)
        weakref.finalize(snapshot, _drop, self._ranks, number)
        return snapshot

    def restore(self, saved: SavedState) -> None:
        self._ranks.each(Rank.restore, saved)
        self._updates, self._resumed = saved.position.updates, saved.position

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


@dataclass(frozen=True)
class _Source:
    _ranks: Ranks
    places: Sequence[Place]
    replicas: int
    specs: Sequence[Spec]

    async def on_ranks(
        self, work: Callable[Concatenate[Sender, P], R], *arguments: P.args, **keywords: P.kwargs
    ) -> list[R]:
        results = self._ranks.submit([Call(Rank.send, (work, arguments, keywords))] * len(self.places))
        return await asyncio.shield(asyncio.wrap_future(results))


@dataclass(frozen=True)
class _Snapshot:
    _ranks: Ranks
    _number: int
    _is_copy: bool
    nbytes: int
    dtype: torch.dtype

    def write(self, folder: Path) -> dict[Path, str]:
        results: list[Any] = self._ranks.each(Rank.write_snapshot, self._number, folder, aside=self._is_copy)
        if failures := [result for result in results if isinstance(result, str)]:
            raise OSError(failures[0])
        return {path: digest for hashes in results for path, digest in hashes.items()}


def _drop(ranks: Ranks, number: int) -> None:
    """A snapshot that was never written would keep its host memory."""
    with suppress(RankLost):
        ranks.submit([Call(Rank.drop_snapshot, (number,), aside=True)] * len(ranks.workers))
