"""Builds the trainers, once they are known to fit."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import torch

from milepost.assembly.caches import engine_weight_bytes
from milepost.assembly.device_room import spare_bytes
from milepost.assembly.optimizer_room import Offload, check_optimizer_room, smaller_state
from milepost.assembly.plan import Plan
from milepost.assembly.rank_memory import rank_footprint, rank_state
from milepost.checkpoints.fingerprints import model_fingerprint
from milepost.config import Config
from milepost.errors import InputError
from milepost.kernels import select_kernels
from milepost.models import Architecture, Model
from milepost.trainers import DeviceTrainer, Trainer
from milepost.trainers.backend import RankSettings
from milepost.trainers.backends import backend_of
from milepost.trainers.held import frozen_dtype, frozen_parameters
from milepost.trainers.sharded import ShardedTrainer
from milepost.weights.checksum import fp32_checksums


class Trainers(NamedTuple):
    policy: Trainer
    critic: Trainer | None


def check_trainers(plans: Sequence[Plan]) -> None:
    for plan in plans:
        check_training(plan.inputs.architecture, plan.config)
    config, inputs, layout = plans[0].config, plans[0].inputs, plans[0].layout
    frozen = frozen_parameters(inputs.architecture, config.train)
    outlines, on_gpu = [plan.outline for plan in plans], layout.device.type == "cuda"
    rank_bytes = max(rank_state(outlines, stage).total for stage in range(config.train.pipeline_ranks))
    offloads = [Offload(plan.train, rank_footprint([plan.outline])) for plan in plans]
    remedies = [*smaller_state(offloads, on_gpu), "raise train.ranks"]
    remedies += ["set train.freeze_experts"] * bool(inputs.architecture.mixture and not frozen)
    remedies += ["add [lora]"] * (not config.lora)
    spare_bytes(config.model.path, layout, rank_bytes, engine_weight_bytes(outlines), remedies)
    check_optimizer_room(offloads, layout.trainer)


def check_training(shape: Architecture, config: Config) -> None:
    if not shape.mixture and (config.train.freeze_experts or config.train.expert_ranks > 1):
        key = "freeze_experts" if config.train.freeze_experts else "expert_ranks"
        raise InputError(f"train.{key} has no effect, because model.path has no experts. Remove it.")
    backend_of(config.train).check(shape, config)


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
        staging = layout.staging_bytes(plan.outline.weight_bytes)
        if not layout.trainer_is_here:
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
