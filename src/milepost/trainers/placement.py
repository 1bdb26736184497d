"""Chooses the optimizer that keeps its state where the settings say."""

from collections.abc import Sequence

from torch import Tensor
from torch.distributed import ProcessGroup

from milepost.config import TrainConfig
from milepost.trainers.optimizer import Optimizer, ResidentOptimizer
from milepost.trainers.streaming.footprint import is_streamed
from milepost.trainers.streaming.optimizer import StreamedOptimizer


def make_optimizer(
    masters: list[Tensor],
    config: TrainConfig,
    steps: int,
    shards: ProcessGroup | None = None,
    casts: Sequence[Tensor] = (),
    sums: list[Tensor] | None = None,
) -> Optimizer:
    """It takes over `masters`. `casts` are the model's parameters, if those are other tensors.

    `sums` are the gradient sums, if they exist already. Masters that will move to a store must lie in those.
    """
    if is_streamed(config):
        return StreamedOptimizer(masters, config, steps, shards, casts, sums)
    return ResidentOptimizer(masters, config, steps, shards, sums)
