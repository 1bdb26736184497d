"""Each engine's weights and cache."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from milepost.assembly import caches
from milepost.assembly.layout import PROCESS_BYTES, Site
from milepost.assembly.outline import Outline
from milepost.assembly.rank_memory import Memory
from milepost.assembly.sglang import runs_sglang
from milepost.config import SglangConfig
from milepost.engines.native import cache_bytes_per_token, plan_cache_tokens
from milepost.errors import InputError
from milepost.runtime.workers import Slot


class Engine(NamedTuple):
    site: Site
    slot: Slot
    is_sglang: bool
    memory: Memory
    """On each of its devices."""
    cache_tokens: int
    lacking_bytes: int
    """For one episode in its cache, which `memory` holds nonetheless."""


def size_engines(
    outlines: Sequence[Outline], lent_bytes: int, free_bytes: Callable[[Slot], int]
) -> list[Engine]:
    if not any(outline.config.rolls_out for outline in outlines):
        return []
    rooms = caches.cache_room(outlines, lent_bytes, free_bytes)
    return [
        _size(outlines, site, slot, rooms[slot], free_bytes(slot))
        for site in outlines[0].layout.sites
        for slot in site.slots
    ]


def _size(outlines: Sequence[Outline], site: Site, slot: Slot, room_bytes: int, free_bytes: int) -> Engine:
    config, dtype, shape = outlines[0].config, outlines[0].layout.dtype, caches.engine_shape(outlines)
    rollout = caches.fit_slots(config.rollout, shape, sum(outline.episodes_at(site) for outline in outlines))
    devices, servers = max(1, len(slot.gpus)), _servers_at(outlines[0], site)
    weights, token_bytes = (
        caches.engine_weight_bytes(outlines) // devices,
        cache_bytes_per_token(shape, dtype),
    )
    try:
        if servers:
            token_bytes = caches.server_token_bytes(shape, dtype, servers.parallelism)
            tokens = caches.server_cache_tokens(servers, shape, dtype, rollout, slot, room_bytes)
        else:
            tokens = plan_cache_tokens(shape, dtype, rollout, room_bytes)
    except InputError:  # There is no room for one episode.
        tokens = min(room_bytes * devices // token_bytes, shape.context_tokens - 1)
    if tokens is None:
        tokens = int(_static_share(config.sglang) * free_bytes - weights) * devices // token_bytes
    lacking = max(0, shape.context_tokens - tokens)
    cache, process = (tokens + lacking) * token_bytes // devices, PROCESS_BYTES * (not site.embedded)
    memory = Memory(weights, cache=cache, other=process)
    return Engine(site, slot, bool(servers), memory, max(0, tokens), lacking * token_bytes // devices)


def _servers_at(outline: Outline, site: Site) -> SglangConfig | None:
    """None for native engines."""
    if outline.config.sglang.urls and site is outline.layout.rollout:
        return SglangConfig(args=("--tp-size", str(len(site.slots[0].gpus))))
    return outline.config.sglang if runs_sglang(outline.config, site) else None


def _static_share(settings: SglangConfig) -> float:
    """Of a GPU's free memory, which SGLang fills with weights and cache when it sizes that itself."""
    try:
        (share,) = map(float, settings.options["mem-fraction-static"])
    except ValueError:
        share = 0
    if not 0 < share <= 1:
        raise InputError("sglang.args must give --mem-fraction-static one number, above 0 and at most 1.")
    return share
