"""Whether a diffusion model's run fits its devices, and whether its passes must be recomputed."""

import math
from collections.abc import Iterable

import torch
from safetensors import safe_open
from torch import Tensor

from milepost import hardware
from milepost.assembly.device_room import spare_bytes
from milepost.assembly.layout import Layout
from milepost.assembly.optimizer_room import Offload, check_optimizer_room, smaller_state
from milepost.config import Config
from milepost.diffusion.blueprint import Blueprint
from milepost.diffusion.trainer.protocol import TrainerSettings
from milepost.errors import InputError
from milepost.trainers.held import Held
from milepost.trainers.streaming.footprint import Footprint

_ACTIVATIONS_SHARE = 0.6
"""Of what the state leaves. An engine's passes and the allocator take some too."""


def fitted(settings: TrainerSettings, blueprint: Blueprint, layout: Layout, samples: int) -> TrainerSettings:
    """With `recompute_activations` decided, for passes of so many samples. Raises InputError if none fits."""
    train, dtype, hollow = settings.train, blueprint.dtype, blueprint.hollow
    shards, whole = train.ranks // train.replicas, _count(hollow.tensors())
    trained = _count(hollow.trained())
    is_cast = layout.trainer_is_here and dtype != torch.float32
    held = Held(trained // shards, (whole - trained) // shards, trained // shards, dtype, is_cast)
    parts = held.streamed(train), held.paused(train, settings.keeps_reference)
    offloads = [Offload(train, footprint := Footprint(*map(sum, zip(*parts, strict=True))))]
    copies = (settings.keeps_reference and not hollow.adapter) * dtype.itemsize
    copies += settings.is_averaged * (torch.float32.itemsize + dtype.itemsize * layout.trainer_is_here)
    rank_bytes = held.weight_bytes + held.gradient_bytes + held.optimizer_bytes(train) + footprint.device
    rank_bytes += copies * held.trained

    coders = _frozen_values(blueprint) * dtype.itemsize
    rank_bytes += coders * (settings.flow.algorithm.name == "sft")
    # An engine in this process shares what is frozen with the trainer.
    engine_bytes = coders + (trained if layout.rollout.embedded else whole) * dtype.itemsize
    engine_bytes *= settings.flow.algorithm.name != "sft"
    remedies = [*smaller_state(offloads, layout.device.type == "cuda"), "raise train.ranks"]
    remedies += ["add [lora]"] * (not hollow.adapter)
    spare = spare_bytes(settings.flow.model.path, layout, rank_bytes, engine_bytes, remedies)
    check_optimizer_room(offloads, layout.trainer)

    if train.recompute_activations is not None:
        return settings
    rows = samples * (1 + (settings.flow.algorithm.name == "flow_grpo" and blueprint.design.guidance > 1))
    recomputes = rows * blueprint.family.activation_values() * dtype.itemsize > _ACTIVATIONS_SHARE * spare
    return settings._replace(train=train.model_copy(update={"recompute_activations": recomputes}))


def check_sample_room(config: Config, blueprint: Blueprint) -> None:
    """This process holds the samples of every outstanding step, and of the one before them."""
    family, window = blueprint.family, blueprint.settings.diffusion.trained_steps
    latents = 1 + len(window) * (2 if config.algorithm.name == "nft" else 1)
    each = 3 * math.prod(family.size) + latents * math.prod(family.latent_shape) * torch.float32.itemsize
    steps = min(config.schedule.max_staleness + 2, config.run.steps)
    needed = steps * config.rollout.prompts_per_step * config.rollout.samples_per_prompt * each
    if needed > (free := hardware.free_bytes(torch.device("cpu"))):
        raise InputError(
            f"The samples and trajectories that this run holds at once take {needed / 2**30:.1f} GiB, and "
            f"this machine has {free / 2**30:.1f} GiB of memory free. Lower rollout.prompts_per_step, narrow "
            "diffusion.window, or choose a smaller size."
        )


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _frozen_values(blueprint: Blueprint) -> int:
    total, files = 0, blueprint.files
    for file in files.frozen_files():
        if file.suffix == ".safetensors":
            with blueprint.reading_weights(file), safe_open(files.whole / file, "pt") as weights:
                names = weights.keys()
                total += sum(math.prod(weights.get_slice(name).get_shape()) for name in names)
    return total
