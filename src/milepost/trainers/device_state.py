"""A network's weights and optimizer on one device."""

from collections.abc import Mapping
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from milepost.config import TrainConfig
from milepost.hardware import free_bytes
from milepost.models import NamedWeights
from milepost.models.network import Network
from milepost.models.quantisation.plan import Quantisation
from milepost.trainers.columns import ColumnWeights, Resident
from milepost.trainers.pausing import Pause
from milepost.trainers.placement import make_optimizer
from milepost.trainers.protocol import Snapshot, Update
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

N = TypeVar("N", bound=Network)


class DeviceState(Generic[N]):
    """A `Trainable`. A subclass adds the passes, whose gradients find their own way to the optimizer."""

    def __init__(
        self,
        masters: N,
        model: N,
        config: TrainConfig,
        steps: int,
        keep_reference: bool,
        keeps_weights: bool,
        untrained: Mapping[str, Tensor] | None = None,
        packing: Quantisation | None = None,
    ) -> None:
        """Takes over `masters`, whose trained weights are fp32, and `model`, which is those or their cast.

        It `keeps_weights` in its sleep if an engine may ask for them then.
        """
        self._config, self._untrained, self.model, self.dtype = config, untrained or {}, model, model.dtype
        casts = () if self.model is masters else self.model.trained()
        self.optimizer = make_optimizer([p.detach() for p in masters.trained()], config, steps, casts=casts)
        for parameter, total in zip(self.model.trained(), self.optimizer.gradients, strict=True):
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, total))
        self._reference = self.model if self.model.adapter else None
        if keep_reference and not self._reference:
            self._reference = self.model.copy()
        weights = self.model.trained() * (not keeps_weights)
        if casts and isinstance(self.optimizer.masters, Resident):
            weights += self.optimizer.masters.tensors
        if self._reference and self._reference is not self.model:
            weights += self._reference.trained()
        self._pause = Pause(self.optimizer, weights, config)
        self.lent_bytes = self._pause.nbytes
        self.source = LocalSource(self.weights(), packing)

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
        return Position(self.optimizer.updates, 0, 0, self.dtype)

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
        parts = self._whole_state() if whole_state else {MODEL: WholeWeights(self.weights())}
        return RankSnapshot(parts, self._untrained, copy)

    def restore(self, saved: SavedState) -> None:
        for tensors, target in zip(saved.read(), self._state(), strict=True):
            target.load(tensors.items())
        self.optimizer.resume(saved.position.updates)
        self._copy_masters()

    def _copy_masters(self) -> None:
        """Runs whenever they have changed. Streamed ones were cast into the model as they passed."""
        if isinstance(masters := self.optimizer.masters, Resident):
            torch._foreach_copy_([p.detach() for p in self.model.trained()], list(masters.tensors))

    def _whole_state(self) -> dict[str, WholeWeights]:
        return dict(zip((MODEL, MEANS, SQUARES), self._state(beside_masters=self.weights()), strict=True))

    def _state(self, beside_masters: NamedWeights = ()) -> list[ColumnWeights]:
        return [
            ColumnWeights(column, self.model.named_views(column.tensors), others)
            for column, others in zip(self.optimizer.columns, (beside_masters, (), ()), strict=True)
        ]


def _move_gradient(total: Tensor, parameter: Tensor) -> None:
    """Each gradient joins its fp32 sum as soon as it exists, so none is ever summed in bf16."""
    assert parameter.grad is not None
    total += parameter.grad
    parameter.grad = None
