"""AdamW over fp32 master weights, for a model that may hold less precision."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from milepost.config import TrainConfig
from milepost.trainers.protocol import Update

_EPS = 1e-8


class Optimizer:
    """Owns the master weights, gradient sums and moments. All are allocated before memory is budgeted."""

    def __init__(
        self, parameters: list[nn.Parameter], masters: list[Tensor], config: TrainConfig, steps: int
    ) -> None:
        """In fp32, `masters` may be the parameters' own storage."""
        self._config, self._steps = config, steps
        self._parameters, self.masters = [parameter.detach() for parameter in parameters], masters
        self.gradients, self.means, self.squares = ([torch.zeros_like(m) for m in masters] for _ in range(3))
        self._counts = [master.new_zeros(()) for master in masters]
        self.updates = 0
        for parameter, total in zip(parameters, self.gradients, strict=True):
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, total))

    def step(self, denominator: float) -> Update:
        config = self._config
        lr = learning_rate(config, self._steps, self.updates)
        norm = torch.nn.utils.get_total_norm(self.gradients, foreach=True).item() / denominator
        if applied := math.isfinite(norm):
            clipping = config.max_grad_norm / max(norm, config.max_grad_norm)
            torch._foreach_mul_(self.gradients, clipping / denominator)
            self._apply(lr, config.weight_decay, dimensions=2)
            self._apply(lr, 0.0, dimensions=1)
            torch._foreach_copy_(self._parameters, self.masters)
            self.updates += 1
        torch._foreach_zero_(self.gradients)
        return Update(norm, lr, applied)

    def resume(self, updates: int) -> None:
        """Goes on after so many updates, once the masters and moments have been filled with their result."""
        self.updates = updates
        for count in self._counts:
            count.fill_(updates)
        torch._foreach_copy_(self._parameters, self.masters)

    def _apply(self, lr: float, weight_decay: float, dimensions: int) -> None:
        masters, gradients, means, squares, counts = (
            [tensor for tensor, master in zip(column, self.masters, strict=True) if master.ndim == dimensions]
            for column in (self.masters, self.gradients, self.means, self.squares, self._counts)
        )
        beta1, beta2 = self._config.betas
        adamw(
            masters, gradients, means, squares, [], counts,
            lr=lr, beta1=beta1, beta2=beta2, eps=_EPS, weight_decay=weight_decay,
            fused=True, amsgrad=False, maximize=False,
        )  # fmt: skip


def learning_rate(config: TrainConfig, steps: int, updates_done: int) -> float:
    warmup, total = (count * config.updates_per_step for count in (config.warmup_steps, steps))
    if updates_done < warmup:
        return config.lr * (updates_done + 1) / warmup
    if config.lr_schedule == "linear":
        return config.lr * max(total - updates_done, 0) / max(total - warmup, 1)
    return config.lr


def _move_gradient(total: Tensor, parameter: Tensor) -> None:
    """Each gradient joins its fp32 sum as soon as it exists, so none is ever summed in bf16."""
    assert parameter.grad is not None
    total += parameter.grad
    parameter.grad = None
