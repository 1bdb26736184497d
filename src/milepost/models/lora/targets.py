"""From `[lora]` to a model's shape with that adapter."""

import dataclasses
from collections.abc import Iterable
from typing import TypeVar

import torch

from milepost.config import LoraConfig
from milepost.errors import InputError
from milepost.kernels import select_kernels
from milepost.models.architecture import Architecture
from milepost.models.lora.layers import DOWN, EXPERTS, Adapter, is_named
from milepost.models.model import Model
from milepost.models.network import Network
from milepost.models.pretrained import Pretrained

Shape = TypeVar("Shape", bound=Architecture)


def adapted(pretrained: Pretrained, shape: Shape, config: LoraConfig | None, seed: int = 0) -> Shape:
    """Raises InputError for a target that matches nothing."""
    if not config:
        return shape
    shape = dataclasses.replace(shape, adapter=Adapter(config.rank, config.alpha, config.targets, seed))
    model = hollow_model(pretrained, shape)
    check_targets(model, bool(shape.mixture))
    return dataclasses.replace(
        shape, adapter_parameters=sum(factor.numel() for factor in model.published_weights().values())
    )


def check_targets(model: Network, has_experts: bool = False) -> None:
    assert model.adapter
    modules = [site.module_of(name) for site in model.sites() for name in site.outputs]
    if not modules:
        raise InputError("lora: this model's layers have no linear module for an adapter. Remove [lora].")
    for target in model.adapter.targets or ():
        if not any(is_named(module, target) for module in modules):
            names = ", ".join(dict.fromkeys(map(_last_name, modules)))
            lacks = " Its experts take no adapter." if target == EXPERTS and has_experts else ""
            raise InputError(
                f'lora.targets holds "{target}", which matches nothing in the layers.{lacks} Choose from '
                f'{names}, or give more of a name such as "{modules[0]}". Leave it out to train all.'
            )


def _last_name(module: str) -> str:
    """A number alone, as in `to_out.0`, would say nothing."""
    parts = module.split(".")
    return ".".join(parts[-2:]) if parts[-1].isdigit() else parts[-1]


def describe_adapter(shape: Architecture, factors: Iterable[str], lr: float) -> str | None:
    if not shape.adapter:
        return None
    matrices = (name.removesuffix(DOWN).split(".") for name in factors if name.endswith(DOWN))
    targets = dict.fromkeys(EXPERTS if parts[-2] == EXPERTS else parts[-1] for parts in matrices)
    return (
        f"Only an adapter is trained, at a rate of {lr:g}: {shape.adapter_parameters:,} values, "
        f"of rank {shape.adapter.rank} on {', '.join(targets)}."
    )


def hollow_model(pretrained: Pretrained, shape: Architecture) -> Model:
    """For its names and shapes."""
    cpu, brief = torch.device("cpu"), dataclasses.replace(shape, context_tokens=1)
    return pretrained.build(brief, select_kernels(cpu), torch.float32, cpu, allocate=False)
