"""The short form of `milepost plan`, which a run prints with the sizes that it has really chosen."""

from milepost.assembly.caches import server_token_bytes
from milepost.assembly.outline import Outline
from milepost.assembly.passes import largest_pass
from milepost.assembly.rank_memory import Memory, rank_state
from milepost.engines.native import cache_bytes_per_token
from milepost.trainers.memory import Budget

_UNITS = ("KiB", "MiB", "GiB", "TiB")


def summarise(outline: Outline, budget: Budget, cache_tokens: int) -> str:
    stages = (
        rank_state([outline], stage) + Memory(activations=largest_pass(outline, load.cost, budget).nbytes)
        for stage, load in enumerate(outline.loads)
    )
    rank = max(stages, key=lambda memory: memory.total)
    parts = ", ".join(
        f"{name} {describe_bytes(getattr(rank, name))}"
        for name in ("weights", "gradients", "optimizer", "activations")
    )
    batch, memory = f"A step is {describe_batch(outline)}.", f"A trainer rank takes up to: {parts}."
    if outline.config.rolls_out:
        batch += f" A weight update is {describe_bytes(outline.update_bytes)}."
    if cache_tokens and outline.layout.rollout.slots:  # How attached servers hold theirs is unknown.
        memory += f" The engines' KV takes {describe_bytes(cache_tokens * _token_bytes(outline))}."
    return f"{batch}\n{memory}"


def describe_batch(outline: Outline) -> str:
    episodes = f"{counted(outline.step_episodes, 'episode')} of up to {outline.shape.context_tokens:,} tokens"
    if outline.config.is_supervised:
        return episodes
    prompts = counted(outline.config.rollout.prompts_per_step, "prompt")
    return f"{prompts} x {counted(outline.group_episodes, 'sample')} = {episodes}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def describe_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 10) // 10, len(_UNITS))
    return f"{count / 1024**power:.1f} {_UNITS[power - 1]}"


def _token_bytes(outline: Outline) -> int:
    config, shape, dtype = outline.config, outline.shape, outline.layout.dtype
    if config.rollout.backend == "sglang":
        return server_token_bytes(shape, dtype, config.sglang.parallelism)
    return cache_bytes_per_token(shape, dtype)
