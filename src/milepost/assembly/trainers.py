"""Builds the trainers, once they are known to fit."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import torch

from milepost.assembly.inputs import Inputs
from milepost.assembly.layout import Layout
from milepost.assembly.optimizer_room import check_optimizer_room, rank_footprint, smaller_state
from milepost.assembly.plan import Plan
from milepost.checkpoints.fingerprints import model_fingerprint
from milepost.config import Config, TrainConfig
from milepost.errors import InputError
from milepost.kernels import select_kernels
from milepost.models import Architecture, Model
from milepost.models.architecture import DecoderArchitecture
from milepost.trainers import DeviceTrainer, Trainer
from milepost.trainers.memory import frozen_dtype, frozen_parameters, state_bytes
from milepost.trainers.sequence import check_heads
from milepost.weights.checksum import fp32_checksums


class Trainers(NamedTuple):
    policy: Trainer
    critic: Trainer | None


def weight_bytes(inputs: Inputs, layout: Layout) -> int:
    return (inputs.architecture.parameters + inputs.architecture.adapter_parameters) * layout.dtype.itemsize


def engine_bytes(config: Config, inputs: Inputs, layout: Layout) -> int:
    """Of an engine's own weights. One in the trainer's process shares the frozen ones, unless it packs."""
    shares = all(site.embedded for site in layout.sites) and not inputs.architecture.quantisation
    shared = frozen_parameters(inputs.architecture, config.train) if shares else 0
    tower = sum(weight.numel() for weight in inputs.pretrained.tower_weights.values())
    return inputs.architecture.engine_bytes(layout.dtype) + (tower - shared) * layout.dtype.itemsize


def check_trainers(plans: Sequence[Plan]) -> None:
    for plan in plans:
        _check_parallelism(plan.inputs.architecture, plan.config.train)
        check_heads(plan.inputs.architecture, plan.config.train.sequence_ranks)
        _check_experts(plan.inputs.architecture, plan.config.train)
    config, inputs, layout = plans[0].config, plans[0].inputs, plans[0].layout
    weights, shards = weight_bytes(inputs, layout), config.train.ranks // config.train.replicas
    frozen = frozen_parameters(inputs.architecture, config.train)
    states = [
        state_bytes(inputs.architecture, layout.dtype, not layout.trainer_is_here, frozen, plan.config.train)
        for plan in plans
        for _ in range(1 + plan.config.algorithm.has_critic)
    ]
    # A rank in a process of its own casts its shards in order to send them.
    copies = 0 if config.lora else bool(config.algorithm.kl_coef) + (not layout.trainer_is_here)
    shared = frozen * layout.dtype.itemsize if layout.trainer_is_here else 0
    rank_bytes = (
        sum(states) - (len(states) - 1) * shared * bool(config.lora) + copies * (weights - shared)
    ) // shards
    streamed, on_gpu = rank_footprint(plans), layout.device.type == "cuda"
    rank_bytes += streamed.device + (0 if on_gpu else streamed.host)
    can_freeze = inputs.architecture.mixture and not frozen
    for place, slot in {slot.place: slot for slot in layout.trainer}.items():
        needed = layout.ranks_at(slot) * rank_bytes + layout.resident_bytes(
            slot, engine_bytes(config, inputs, layout)
        )
        if needed > (free := slot.free_bytes()):
            raise InputError(
                f"model.path: {config.model.path} needs {needed / 2**30:.1f} GiB for its weights and "
                f"optimizer, engines included, and {place} has {free / 2**30:.1f} GiB free. Free some "
                f"memory, {smaller_state(plans, on_gpu)}raise train.ranks, "
                f"{'set train.freeze_experts, ' if can_freeze else ''}"
                f"{'' if config.lora else 'add [lora], '}"
                "or choose a smaller model or fewer engines."
            )
    check_optimizer_room(plans)


def _check_parallelism(shape: Architecture, config: TrainConfig) -> None:
    for key in ("sequence_ranks", "expert_ranks"):
        if getattr(config, key) > 1 and not isinstance(shape, DecoderArchitecture):
            raise InputError(
                f"train.{key} needs Milepost's own decoder, and model.path runs on transformers' modules. "
                "Remove it: train.ranks alone shards any model."
            )


def _check_experts(shape: Architecture, config: TrainConfig) -> None:
    if not shape.mixture:
        if config.freeze_experts or config.expert_ranks > 1:
            key = "freeze_experts" if config.freeze_experts else "expert_ranks"
            raise InputError(f"train.{key} has no effect, because model.path has no experts. Remove it.")
    elif (experts := shape.mixture.experts) % config.expert_ranks:
        raise InputError(
            f"train.expert_ranks is {config.expert_ranks}. "
            f"Set it to a divisor of the model's {experts} experts."
        )


def load_trainers(plans: Sequence[Plan], threads: int, stack: ExitStack) -> tuple[list[Trainers], str]:
    """With them comes a fingerprint of the starting model, which does not depend on the ranks."""
    pretrained, layout = plans[0].inputs.pretrained, plans[0].layout
    base: Model | None = None

    def load(plan: Plan, is_critic: bool) -> Trainer:
        nonlocal base
        config, shape = plan.config, replace(plan.inputs.architecture, is_critic=is_critic)
        train = config.critic_training if is_critic else config.train
        train = train.model_copy(update=plan.placement)
        keep_reference = config.algorithm.kl_coef > 0 and not is_critic
        keeps_weights = layout.sends_from_weights and not is_critic
        staging = layout.staging_bytes(weight_bytes(plan.inputs, layout))
        if not layout.trainer_is_here:
            from milepost.trainers.fsdp import RankSettings, ShardedTrainer

            settings = RankSettings(
                config.model,
                train,
                config.run.steps,
                shape.context_tokens,
                layout.dtype,
                keep_reference,
                staging,
                config.lora,
                config.run.seed,
                is_critic,
                config.rollout.precision,
                keeps_weights,
            )
            logs = plan.folder.logs / "critic" if is_critic else plan.folder.logs
            return stack.enter_context(ShardedTrainer(settings, shape, layout.trainer, threads, logs))
        if base and shape.adapter:
            masters = pretrained.build_on(base, shape, torch.float32)
        else:
            kernels = select_kernels(layout.device, exact=config.model.exact_logprobs)
            frozen_as = frozen_dtype(shape, train, layout.dtype)
            base = masters = pretrained.build(
                shape, kernels, torch.float32, layout.device, frozen_as=frozen_as
            )
        untrained = {} if config.lora or is_critic else pretrained.untrained
        overlaps = layout.rollout.embedded and (config.schedule.max_staleness > 0 or len(plans) > 1)
        return DeviceTrainer(
            masters,
            layout.dtype,
            train,
            config.run.steps,
            keep_reference,
            staging,
            untrained,
            overlaps,
            keeps_weights,
        )

    trainers = [
        Trainers(load(plan, False), load(plan, True) if plan.config.algorithm.has_critic else None)
        for plan in plans
    ]
    sums = getattr(trainers[0].policy, "starting_checksums", None)  # Ranks have shared the reading.
    return trainers, model_fingerprint(
        pretrained, sums or fp32_checksums(pretrained.weights(), layout.device)
    )
