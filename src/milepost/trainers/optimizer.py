"""AdamW over fp32 master weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, all_reduce
from torch.optim.adamw import adamw

from milepost.config import TrainConfig
from milepost.trainers.columns import Column, Resident
from milepost.trainers.protocol import Update

_EPS = 1e-8


class Tensors(NamedTuple):
    """AdamW's arguments, with an entry in each for every tensor."""

    masters: Sequence[Tensor]
    gradients: Sequence[Tensor]
    means: Sequence[Tensor]
    squares: Sequence[Tensor]
    updates: Sequence[Tensor]


class Optimizer(ABC):
    """Owns the master weights, gradient sums and moments. All are allocated before memory is budgeted."""

    masters: Column
    means: Column
    squares: Column

    def __init__(
        self, gradients: list[Tensor], config: TrainConfig, steps: int, shards: ProcessGroup | None
    ) -> None:
        """With `shards`, its tensors are this rank's part of what that group holds together."""
        self._config, self._steps, self._shards, self.gradients = config, steps, shards, gradients
        self.updates = 0

    @property
    def columns(self) -> tuple[Column, Column, Column]:
        return self.masters, self.means, self.squares

    def step(self, denominator: float) -> Update:
        config = self._config
        lr = learning_rate(config, self._steps, self.updates)
        norm = self._gradient_norm() / denominator
        if applied := math.isfinite(norm):
            clipping = config.max_grad_norm / max(norm, config.max_grad_norm)
            torch._foreach_mul_(self.gradients, clipping / denominator)
            self._update(lr)
            self.updates += 1
        torch._foreach_zero_(self.gradients)
        return Update(norm, lr, applied)

    def resume(self, updates: int) -> None:
        """Goes on after so many updates, once the masters and moments have been filled with their result."""
        self.updates = updates

    @abstractmethod
    def moments_on_device(self) -> list[Tensor]: ...

    @abstractmethod
    def _update(self, lr: float) -> None:
        """Applies the gradients, which are already divided and clipped."""

    def _gradient_norm(self) -> float:
        norm = torch.nn.utils.get_total_norm(self.gradients, foreach=True)
        if self._shards is None:
            return norm.item()
        all_reduce(square := norm.double().square(), group=self._shards)
        return math.sqrt(square.item())

    def _adamw(self, tensors: Tensors, are_matrices: Sequence[bool], lr: float) -> None:
        beta1, beta2 = self._config.betas
        for matrices, weight_decay in ((True, self._config.weight_decay), (False, 0.0)):
            masters, gradients, means, squares, counts = (
                [tensor for tensor, kind in zip(column, are_matrices, strict=True) if kind == matrices]
                for column in tensors
            )
            adamw(
                masters, gradients, means, squares, [], counts,
                lr=lr, beta1=beta1, beta2=beta2, eps=_EPS, weight_decay=weight_decay,
                fused=True, amsgrad=False, maximize=False,
            )  # fmt: skip


class ResidentOptimizer(Optimizer):
    """All its state is on the device, in fp32."""

    def __init__(
        self,
        masters: list[Tensor],
        config: TrainConfig,
        steps: int,
        shards: ProcessGroup | None = None,
        sums: list[Tensor] | None = None,
    ) -> None:
        gradients = sums or [torch.zeros_like(master) for master in masters]
        means, squares = ([torch.zeros_like(master) for master in masters] for _ in range(2))
        super().__init__(gradients, config, steps, shards)
        self.masters, self.means, self.squares = map(Resident, (masters, means, squares))
        self._tensors = Tensors(masters, gradients, means, squares, [m.new_zeros(()) for m in masters])

    def moments_on_device(self) -> list[Tensor]:
        return [*self.means.tensors, *self.squares.tensors]

    def resume(self, updates: int) -> None:
        super().resume(updates)
        for count in self._tensors.updates:
            count.fill_(updates)

    def _update(self, lr: float) -> None:
        self._adamw(self._tensors, [master.ndim > 1 for master in self._tensors.masters], lr)


def learning_rate(config: TrainConfig, steps: int, updates_done: int) -> float:
    warmup, total = (count * config.updates_per_step for count in (config.warmup_steps, steps))
    if updates_done < warmup:
        return config.lr * (updates_done + 1) / warmup
    if config.lr_schedule == "linear":
        return config.lr * max(total - updates_done, 0) / max(total - warmup, 1)
    return config.lr
