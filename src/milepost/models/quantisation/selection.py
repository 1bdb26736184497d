"""From the settings of precision to a model's shape with those matrices quantised."""

import dataclasses
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch

from milepost.config import ModelConfig
from milepost.errors import InputError
from milepost.kernels import select_kernels
from milepost.kernels.formats import FORMATS
from milepost.models.architecture import Architecture, DecoderArchitecture
from milepost.models.decoder import Decoder
from milepost.models.lora.layers import EXPERTS, is_named
from milepost.models.lora.targets import Shape, hollow_model
from milepost.models.pretrained import Pretrained
from milepost.models.quantisation.plan import Quantisation, Stack


def quantised(pretrained: Pretrained, shape: Shape, config: ModelConfig, for_rollout: str | None) -> Shape:
    """Raises InputError unless the format can hold every matrix that `model.keep_bf16` leaves to it."""
    in_training = config.is_quantised
    if not (name := config.precision if in_training else for_rollout):
        if config.keep_bf16:
            raise InputError("model.keep_bf16 has no effect, because nothing is quantised. Remove it.")
        return shape
    setting = f'{"model" if in_training else "rollout"}.precision is "{name}"'
    if not isinstance(shape, DecoderArchitecture):
        raise InputError(
            f"{setting}, which needs Milepost's own decoder, and model.path runs on transformers' modules. "
            "Remove it."
        )
    model = hollow_model(pretrained, shape)
    assert isinstance(model, Decoder)
    stacks = list(model.stacks())
    kept = _kept_modules(stacks, config.keep_bf16)
    chosen = [stack for stack in stacks if stack.modules[0] not in kept]
    if not chosen:
        raise InputError(f"{setting}, but model.keep_bf16 leaves it no matrix. Remove one of the two.")
    for stack in chosen:
        _check_fit(stack, shape, FORMATS[name].columns_multiple, setting)
    quantisation = Quantisation(FORMATS[name], frozenset(chosen), in_training, config.fp8_gradients)
    return dataclasses.replace(shape, quantisation=quantisation)


def describe_quantisation(shape: Architecture, device: torch.device | None) -> str | None:
    """Without a `device`, it is one of another machine."""
    if not (plan := shape.quantisation):
        return None
    who = "The trainer and the engines compute" if plan.in_training else "The engines alone compute"
    text = f"{who} with {plan.parameters / shape.parameters:.0%} of the weights in {plan.format.name}."
    if not device:
        return text
    is_direct = select_kernels(device).has_instructions
    direct = sum(s.parameters for s in plan.stacks if is_direct(plan.format, s.shape, device))
    if direct == plan.parameters:
        return f"{text} The GPU multiplies in that format."
    share = f"{1 - direct / plan.parameters:.0%} of those" if direct else "They"
    return f"{text} {share} are unpacked for each product, so they save memory and not time."


def _kept_modules(stacks: Sequence[Stack], patterns: Sequence[str]) -> set[str]:
    modules, kept = [module for stack in stacks for module in stack.modules], set[str]()
    for pattern in patterns:
        if not (found := [module for module in modules if fnmatchcase(f".{module}.", f"*.{pattern}.*")]):
            raise InputError(
                f'model.keep_bf16 holds "{pattern}", which matches no matrix that would be quantised. '
                f'Give parts of a name such as "{modules[0]}". '
                "Embeddings, the head, norms and routers are never quantised."
            )
        kept.update(found)
    for stack in stacks:
        inside, outside = ([m for m in stack.modules if (m in kept) == side] for side in (True, False))
        if inside and outside:
            raise InputError(
                f"model.keep_bf16 matches {inside[0]} but not {outside[0]}, and one product computes both. "
                "Match both, or neither."
            )
    return kept


def _check_fit(stack: Stack, shape: DecoderArchitecture, multiple: int, setting: str) -> None:
    owner, _, matrix = stack.modules[0].rpartition(".")
    if shape.mixture and shape.mixture.names.are_stacked and is_named(owner, EXPERTS):
        raise InputError(
            f"{setting}, which has no layout for this family's experts: its files hold them all in one "
            f'tensor. Add "{EXPERTS}" to model.keep_bf16.'
        )
    if stack.inputs % multiple:
        raise InputError(
            f"{setting}, which needs a multiple of {multiple} inputs, and {owner}.{matrix} has "
            f'{stack.inputs}. Add it to model.keep_bf16, or use "fp8", which takes any shape.'
        )
