"""The trainer of a language model on one device."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor

from milepost.config import TrainConfig
from milepost.hardware import free_bytes
from milepost.models import NOTHING_MORE, Model, TokenScores, Wanted
from milepost.trace import Ints, Trace
from milepost.trainers.batching import micro_batches, rows_of
from milepost.trainers.device_state import DeviceState
from milepost.trainers.dithering import dither
from milepost.trainers.memory import Budget, plan_budget
from milepost.trainers.packing import MicroBatch
from milepost.trainers.protocol import Backward, Loss
from milepost.trainers.scoring import Scorer, Tally, in_trace_order, inputs_for, score_traces, upload_inputs
from milepost.trainers.snapshots import (
    Position,
    SavedState,
)
from milepost.weights.shards import WholeWeights


class DeviceTrainer(DeviceState[Model]):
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
        """
        model = masters if dtype == masters.dtype else masters.copy(dtype)
        dither(WholeWeights(masters.named_weights().items()).shards(), masters.architecture, dtype)
        packing = model.architecture.packing
        super().__init__(masters, model, config, steps, keep_reference, keeps_weights, untrained, packing)
        self._reserved_bytes, self._beside_rollout = reserved_bytes, beside_rollout
        self._resumed: Position | None = None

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

    def position(self) -> Position:
        return Position(self.optimizer.updates, self.budget.tokens, self.budget.stretched_tokens, self.dtype)

    def restore(self, saved: SavedState) -> None:
        super().restore(saved)
        self._resumed = saved.position

    def _pack(self, traces: Sequence[Trace]) -> Iterable[MicroBatch]:
        self._pause.check_awake()
        shape, budget = self.model.architecture, self.budget
        return micro_batches(traces, self._config, shape, budget.tokens, budget.stretched_tokens)
