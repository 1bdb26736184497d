"""What a config with `[adapters]` must keep to, so that its runs can share one model and one engine."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from milepost.config.keys import KEYS, SECTIONS
from milepost.config.values import TABLE_NAME
from milepost.config.whole import Config

ADAPTERS = "adapters"
MAX_ADAPTERS = 64
_SHARED = (
    "run.dir",
    "model.*",
    "lora.*",
    "rollout.precision",
    "rollout.max_running_requests",
    "rollout.kv_cache_tokens",
    "rollout.kv_on_update",
)
_OF_ONE_PROCESS = (
    "train.backend",
    "train.ranks",
    "rollout.backend",
    "rollout.engines",
    "rollout.gpus",
    "rollout.take_turns",
    "weights.transport",
    "cluster.address",
)


def table_problems(adapters: Any, has_lora: bool) -> Iterator[str]:
    if not isinstance(adapters, dict) or not 1 <= len(adapters) <= MAX_ADAPTERS:
        yield f"adapters must hold 1 to {MAX_ADAPTERS} tables, each under a line such as [adapters.math]."
        return
    if not has_lora:
        yield "[adapters] needs [lora], which says what shape they all have. Add that section."
    for name, settings in adapters.items():
        if not isinstance(settings, dict) or name in SECTIONS:
            yield f"adapters.{name} is no adapter. Put an adapter's settings under a line like [adapters.a]."
        elif not TABLE_NAME.fullmatch(name):
            yield f"The adapter {name!r} needs a name of up to 64 small letters, digits, - and _."
        else:
            keys = (f"{s}.{key}" for s, table in settings.items() if isinstance(table, dict) for key in table)
            for key in (key for key in keys if any(fnmatchcase(key, shared) for shared in _SHARED)):
                yield f"adapters.{name}.{key} is the same for all adapters. Set it outside [adapters]."


def placement_problems(configs: Mapping[str, Config]) -> Iterator[str]:
    if any(config.diffusion for config in configs.values()):
        yield "[adapters] is for language models. Give each of a diffusion model's a run of its own."
    apart = set()
    for config in configs.values():
        for key in _OF_ONE_PROCESS:
            section, name = key.split(".")
            if getattr(getattr(config, section), name) != KEYS[key].default:
                apart.add(key)
        if config.eval and config.eval.mode == "dedicated":
            apart.add("eval.mode")
    if len({config.train.gpus for config in configs.values()}) > 1:
        apart.add("train.gpus")
    for key in sorted(apart):
        yield f"{key} cannot be used with [adapters], which train in one process on one device. Remove it."
