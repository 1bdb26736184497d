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
) -> Optimizer:
    """It takes over `masters`. `casts` are the model's parameters, if those are other tensors."""
    if is_streamed(config):
        return StreamedOptimizer(masters, config, steps, shards, casts)
    return ResidentOptimizer(masters, config, steps, shards)
