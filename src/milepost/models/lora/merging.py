"""A base model and its adapter, summed into the weights of one model."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from milepost.models.architecture import Architecture
from milepost.models.lora.targets import hollow_model
from milepost.models.network import copy_weights, give_storage
from milepost.models.pretrained import Pretrained
from milepost.models.shard_files import plan_files, write_file, write_index


@torch.no_grad()
def write_merged(
    base: Pretrained, shape: Architecture, factors: Mapping[str, Tensor], dtype: torch.dtype, folder: Path
) -> float:
    """Sums in fp32, a file at a time. Returns the error from rounding to `dtype`, relative to the update."""
    model = hollow_model(base, shape)
    for factor in model.trained():
        give_storage(factor, torch.zeros(factor.shape))
    copy_weights(factors.items(), model.published_weights())
    numbers = {id(tensor): number for number, tensor in enumerate(model.tensors())}
    low_ranks = {numbers[id(low_rank.site.base)]: low_rank for low_rank in model.low_ranks()}
    # Files hold the experts one by one, so a layer's two stacks are asked for in turn.
    update_of = functools.lru_cache(2)(lambda number: low_ranks[number].update())

    with base.reading_weights():
        own = dict(base.weights())
    weights, parameters = base.untrained | own, len(list(model.parameters())) - len(model.trained())
    dtypes = {name: weight.dtype for name, weight in weights.items()}
    dtypes |= {name: dtype for name in own if model.named_rows[name].tensor < parameters}
    errors = updates = 0.0

    def merged(name: str) -> Tensor:
        nonlocal errors, updates
        if name not in own or (rows := model.named_rows[name]).tensor not in low_ranks:
            return weights[name].to(dtypes[name])
        exact = own[name].float() + (update := rows.of(update_of(rows.tensor)))
        rounded = exact.to(dtype)
        errors += (rounded - exact).square().sum().item()
        updates += update.square().sum().item()
        return rounded

    sizes = {name: weight.numel() * dtypes[name].itemsize for name, weight in weights.items()}
    write_index(sizes, folder)
    for file, names in plan_files(sizes).items():
        write_file({name: merged(name) for name in names}, folder / file)
    return math.sqrt(errors / updates) if updates else 0.0
