"""The trainer on one device."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial

import torch
from torch import Tensor

from milepost.config import TrainConfig
from milepost.hardware import free_bytes
from milepost.models import NOTHING_MORE, Model, NamedWeights, TokenScores, Wanted
from milepost.trace import Ints, Trace
from milepost.trainers.batching import micro_batches, rows_of
from milepost.trainers.columns import ColumnWeights, Resident
from milepost.trainers.dithering import dither
from milepost.trainers.memory import Budget, plan_budget
from milepost.trainers.packing import MicroBatch
from milepost.trainers.pausing import Pause
from milepost.trainers.placement import make_optimizer
from milepost.trainers.protocol import Backward, Loss, Snapshot, Update
from milepost.trainers.scoring import Scorer, Tally, in_trace_order, inputs_for, score_traces, upload_inputs
from milepost.trainers.snapshots import (
    COPY_SHARE,
    MEANS,
    MODEL,
    SQUARES,
    Position,
    RankSnapshot,
    SavedState,
    TrainerState,
)
from milepost.weights import LocalSource
from milepost.weights.shards import WholeWeights


class DeviceTrainer:
    description = None

    def __init__(
        self,
        masters: Model,
        dtype: torch.dtype,
        config: TrainConfig,
        steps: int,
        keep_reference: bool = False,
        reserved_bytes: int = 0,
        untrained: Mapping[str, Tensor] | None = None,
        beside_rollout: bool = False,
        keeps_weights: bool = False,
    ) -> None:
        """Takes over `masters`, whose trained weights are fp32, and computes in `dtype`, for so many `steps`.

        `reserved_bytes` will still look free when micro-batches are sized, but are another's.
        It is `beside_rollout` if an engine in this process may be at work during its passes.
        It `keeps_weights` in its sleep if an engine may ask for them then.
        """
        self._config, self._reserved_bytes, self._untrained = config, reserved_bytes, untrained or {}
        self.dtype, self._beside_rollout = dtype, beside_rollout
        self.model = masters if dtype == masters.dtype else masters.copy(dtype)
        dither(WholeWeights(masters.named_weights().items()).shards(), masters.architecture, dtype)
        casts = () if self.model is masters else self.model.trained()
        self.optimizer = make_optimizer([p.detach() for p in masters.trained()], config, steps, casts=casts)
        for parameter, total in zip(self.model.trained(), self.optimizer.gradients, strict=True):
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, total))
        self._reference = self.model if self.model.architecture.adapter else None
        if keep_reference and not self._reference:
            self._reference = self.model.copy()
        weights = self.model.trained() * (not keeps_weights)
        if casts and isinstance(self.optimizer.masters, Resident):
            weights += self.optimizer.masters.tensors
        if self._reference and self._reference is not self.model:
            weights += self._reference.trained()
        self._pause = Pause(self.optimizer, weights, config)
        self.lent_bytes = self._pause.nbytes
        self._resumed: Position | None = None
        self.source = LocalSource(self.weights(), self.model.architecture.packing)

    @property
    def budget(self) -> Budget:
        return self._planned_budget.resuming(self._resumed, self._config)

    @cached_property
    def _planned_budget(self) -> Budget:
        self.model.load_towers()
        return plan_budget(self.model, self._config, free_bytes(self.model.device) - self._reserved_bytes)

    def forward(
        self, traces: Sequence[Trace], *, reference: bool = False, wanted: Wanted = NOTHING_MORE
    ) -> TokenScores:
        model = self._reference if reference else self.model
        if model is None:
            raise ValueError("this trainer keeps no reference model")
        with model.without_adapter() if reference else nullcontext():
            return score_traces(model, traces, self._pack(traces), wanted, replay=not reference)

    def forward_backward(
        self, traces: Sequence[Trace], loss: Loss, inputs: Mapping[str, Tensor], *, has_gradient: bool = True
    ) -> Backward:
        device, scorer = self.model.device, Scorer(self.model, is_paced=self._beside_rollout)
        tally, places, rows = Tally(device), list[Ints](), 0
        for batch in self._pack(traces):
            own = upload_inputs(inputs_for(batch, inputs), device)
            recompute = self.budget.recomputes(rows_of(batch, self.model.architecture), self._config)
            has_room = max(len(batch.tokens), len(batch.targets)) <= self.budget.tokens_with_logits
            with torch.set_grad_enabled(has_gradient):
                passed = scorer(
                    batch,
                    recompute and has_gradient,
                    wanted=Wanted(own.get("ids")),
                    keeps_logits=has_room and not recompute,
                )
                tally.backward(passed, loss, own)
            places.append(batch.places)
            rows += len(batch.tokens)
        scores, sums, routing = tally.result()
        return Backward(in_trace_order([scores], places, traces), sums, rows, routing)

    def step(self, denominator: float) -> Update:
        update = self.optimizer.step(denominator)
        self._copy_masters()
        return update

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def sleep(self) -> None:
        self._pause.sleep()

    def wake(self) -> None:
        self._pause.wake()

    def weights(self) -> NamedWeights:
        """Those that make a version, as the model computes with them."""
        return self.model.published_weights().items()

    def state(self) -> TrainerState:
        """Of what is trained: views of what is resident, and whole copies of what is streamed."""
        return TrainerState(*({name: tensor for name, _, tensor in part.shards()} for part in self._state()))

    def position(self) -> Position:
        return Position(self.optimizer.updates, self.budget.tokens, self.budget.stretched_tokens, self.dtype)

    def can_copy_state(self) -> bool:
        self._pause.check_awake()
        if self._config.optimizer_state == "disk":
            return False
        masters = self.model.named_views(self.optimizer.masters.tensors)
        fixed = sum(weight.nbytes for name, weight in self.weights() if name not in masters)
        size = fixed + 3 * sum(master.nbytes for master in self.optimizer.masters.tensors)
        return size <= COPY_SHARE * free_bytes(torch.device("cpu"))

    def snapshot(self, *, whole_state: bool, copy: bool) -> Snapshot:
        self._pause.check_awake()
        weights = self.model.published_weights().items()
        parts: Mapping[str, WholeWeights] = (
            dict(zip((MODEL, MEANS, SQUARES), self._state(beside_masters=weights), strict=True))
            if whole_state
            else {MODEL: WholeWeights(weights)}
        )
        return RankSnapshot(parts, self._untrained, copy)

    def restore(self, saved: SavedState) -> None:
        for tensors, target in zip(saved.read(), self._state(), strict=True):
            target.load(tensors.items())
        self.optimizer.resume(saved.position.updates)
        self._copy_masters()
        self._resumed = saved.position

    def _copy_masters(self) -> None:
        """Runs whenever they have changed. Streamed ones were cast into the model as they passed."""
        if isinstance(masters := self.optimizer.masters, Resident):
            torch._foreach_copy_([p.detach() for p in self.model.trained()], list(masters.tensors))

    def _state(self, beside_masters: NamedWeights = ()) -> list[ColumnWeights]:
        return [
            ColumnWeights(column, self.model.named_views(column.tensors), others)
            for column, others in zip(self.optimizer.columns, (beside_masters, (), ()), strict=True)
        ]

    def _pack(self, traces: Sequence[Trace]) -> Iterable[MicroBatch]:
        self._pause.check_awake()
        shape, budget = self.model.architecture, self.budget
        return micro_batches(traces, self._config, shape, budget.tokens, budget.stretched_tokens)


def _move_gradient(total: Tensor, parameter: Tensor) -> None:
    """Each gradient joins its fp32 sum as soon as it exists, so none is ever summed in bf16."""
    assert parameter.grad is not None
    total += parameter.grad
    parameter.grad = None
