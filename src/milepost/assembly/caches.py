"""How large an engine's cache is made."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from milepost.assembly.outline import Outline
from milepost.config import RolloutConfig
from milepost.config.sglang import Parallelism, SglangConfig
from milepost.engines.native import cache_bytes_per_token, plan_cache_tokens
from milepost.models import Architecture
from milepost.models.latent import read_latent
from milepost.runtime.workers import Slot


def engine_shape(outlines: Sequence[Outline]) -> Architecture:
    """Adapters share one engine, which must take the longest episode of any."""
    shapes = [outline.shape for outline in outlines if outline.config.rolls_out]
    return replace(shapes[0], context_tokens=max(shape.context_tokens for shape in shapes))


def engine_weight_bytes(outlines: Sequence[Outline]) -> int:
    # Of several adapters, each is held as it is sent, and stacked.
    further_copies = 2 * len(outlines) - 1 if len(outlines) > 1 else 0
    own = max((outline.engine_bytes for outline in outlines if outline.config.rolls_out), default=0)
    return own + further_copies * outlines[0].layout.sent_bytes


def cache_room(
    outlines: Sequence[Outline], lent_bytes: int = 0, free_bytes: Callable[[Slot], int] = Slot.free_bytes
) -> dict[Slot, int]:
    """On each device of each engine, once trainers and teachers are loaded."""
    layout, rank_bytes = outlines[0].layout, max(load.cost.fixed for load in outlines[0].loads)
    lent_bytes *= layout.device.type == "cuda"  # On a CPU, a pause cannot free all that it saves.
    return layout.cache_bytes(engine_weight_bytes(outlines), rank_bytes, lent_bytes, free_bytes)


def fit_slots(rollout: RolloutConfig, shape: Architecture, most_episodes: int) -> RolloutConfig:
    """With no more than can be filled, since each costs cache memory and start-up time."""
    slots = min(rollout.max_running_requests, most_episodes)
    return rollout.model_copy(
        update={"max_running_requests": slots, "max_context_tokens": shape.context_tokens}
    )


def fit_settings(
    rollout: RolloutConfig, shape: Architecture, dtype: torch.dtype, room_bytes: int, most_episodes: int
) -> RolloutConfig:
    """Of a native engine."""
    rollout = fit_slots(rollout, shape, most_episodes)
    return rollout.model_copy(
        update={"kv_cache_tokens": plan_cache_tokens(shape, dtype, rollout, room_bytes)}
    )


def server_cache_tokens(
    settings: SglangConfig,
    shape: Architecture,
    dtype: torch.dtype,
    rollout: RolloutConfig,
    slot: Slot,
    room_bytes: int,
) -> int | None:
    """Left to itself, SGLang takes nearly all that is free, and leaves a trainer beside it nothing."""
    if "mem-fraction-static" in settings.options and not rollout.kv_cache_tokens:
        return None
    token_bytes = server_token_bytes(shape, dtype, settings.parallelism)
    return plan_cache_tokens(shape, dtype, rollout, room_bytes * max(1, len(slot.gpus)), token_bytes)


def server_token_bytes(shape: Architecture, dtype: torch.dtype, sizes: Parallelism) -> int:
    """What a token takes in an SGLang server's cache, on all its GPUs together."""
    ranks = sizes.tensor // sizes.attention_data
    if not (latent := read_latent(shape)):  # Ranks beyond the number of key heads hold copies.
        return cache_bytes_per_token(shape, dtype) * ranks // math.gcd(ranks, shape.key_heads)
    # Each rank holds the whole latent. Every layer has room for an indexer's key, in FP8 with one scale.
    key = latent.indexer.dim + torch.float32.itemsize if latent.indexer else 0
    return ranks * shape.layers * ((latent.latent_rank + latent.rotated_dim) * dtype.itemsize + key)
