"""Single steps that may bring a run closer to fitting. None is trusted until it has been planned."""

import json
from collections.abc import Callable, Iterator

from milepost.config.sglang import split_options
from milepost.planning.forecast import Forecast

Change = dict[str, object]
"""Values by setting."""
Remedies = Callable[[Forecast], Iterator[Change]]
SERVER_GPUS = "--server-gpus"
"""The one that is no setting, since attached servers are the user's own."""

_DIVIDING_RANKS = ("expert_ranks", "sequence_ranks", "tensor_ranks", "pipeline_ranks")
_LEAST_CONTEXT_TOKENS = 1024


def rearranging(now: Forecast) -> Iterator[Change]:
    """They cost only time. The cheapest come first."""
    train, context = now.first.config.train, max(own.shape.context_tokens for own in now.outlines.values())
    if train.recompute_activations is False:
        yield {"train.recompute_activations": True}
    if train.tokens_per_microbatch:
        yield {
            "train.tokens_per_microbatch": min(train.tokens_per_microbatch, now.micro_batches.largest.rows)
            // 2
        }
    if now.engines and not now.first.config.sglang.urls:
        yield {"rollout.kv_cache_tokens": max(context, min(own.cache_tokens for own in now.engines) // 2)}
        yield {"rollout.take_turns": True}
    for place in ("host", "disk"):
        yield {"train.optimizer_state": place}
        yield {"rollout.take_turns": True, "train.paused_state": place}
    yield {"train.replicas": train.replicas // 2}
    yield from _dividing_further(now)


def adding_gpus(now: Forecast) -> Iterator[Change]:
    config = now.first.config
    changes: list[Change] = [
        {"train.ranks": 2 * config.train.ranks} | division for division in ({}, *_dividing_further(now))
    ]
    if config.sglang.urls and now.engines:
        changes.append({SERVER_GPUS: 2 * len(now.engines[0].slot.gpus)})
    elif config.rollout.backend == "sglang":
        options = dict(split_options(config.sglang.args))
        options["tp-size"] = [str(2 * config.sglang.parallelism.tensor)]
        changes.append(
            {"sglang.args": [w for name, values in options.items() for w in (f"--{name}", *values)]}
        )
    if now.machines.gpus:  # On a CPU, more processes only divide the same memory.
        yield from changes
    if now.machines.gpus and not now.first.layout.cluster:
        yield from (change | {"cluster.address": "auto"} for change in ({}, *changes))


def training_less(now: Forecast) -> Iterator[Change]:
    """They change what is learnt."""
    yield {"train.freeze_experts": True}
    if not now.first.config.lora:
        yield {"lora.rank": 16}
    context = max(own.shape.context_tokens for own in now.outlines.values()) // 2
    if context > max(_LEAST_CONTEXT_TOKENS - 1, *(own.prompt_tokens for own in now.outlines.values())):
        yield {"rollout.max_context_tokens": context}


def as_arguments(change: Change) -> list[str]:
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in change.items()
    ]


def _dividing_further(now: Forecast) -> Iterator[Change]:
    return ({f"train.{name}": 2 * getattr(now.first.config.train, name)} for name in _DIVIDING_RANKS)
