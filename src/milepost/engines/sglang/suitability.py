"""What a server must be like for a run. The same is asked before a launch, and of a server that runs."""

from collections.abc import Iterator

from milepost.config import MAX_KEPT_TOKENS, RolloutConfig
from milepost.config.sglang import UNSOUND_OPTIONS, Parallelism
from milepost.engines.sglang.fp8 import OR_NO_FP8
from milepost.engines.sglang.lora.suitability import adapter_faults
from milepost.engines.sglang.mixtures import route_faults
from milepost.engines.sglang.proof import unknown_layouts
from milepost.engines.sglang.terms import Terms
from milepost.engines.sglang.wire import ServerInfo

_WITHOUT_DRAFT_MODEL = (None, "NGRAM", "UNO")
_WITH_KEPT_SETS = (None, "DFLASH", "DSPARK")
_MAX_STOP_STRINGS = 32


def conflicts(sizes: Parallelism, speculation: str | None, terms: Terms) -> Iterator[str]:
    """Each continues a sentence about the server, and ends with the remedy."""
    speculation, rollout = speculation and speculation.upper(), terms.rollout
    transport = terms.transport if terms.replaces_weights else None
    has_draft, joins_groups = speculation not in _WITHOUT_DRAFT_MODEL, sizes.takes_broadcasts
    if terms.lora and sizes.caches > 1:
        yield (
            "has --dp-size or --attn-dp-size, with which SGLang cannot change adapters as a run needs. "
            "Use several servers in their place."
        )
    if transport and has_draft and not joins_groups:
        yield (
            "has both a draft model and --dp-size or --pp-size, and SGLang cannot update such a server "
            "without overwriting the draft. Use several servers in the place of those sizes."
        )
    if transport == "broadcast" and not joins_groups:
        yield (
            "has --dp-size or --pp-size, with which SGLang takes no broadcast. "
            'Set weights.transport to "disk-delta", or use several servers in their place.'
        )
    if transport == "disk-delta" and has_draft:
        yield (
            "has a draft model, which SGLang would overwrite with weights from disk. "
            'Set weights.transport to "broadcast".'
        )
    if _restricts(rollout) and speculation not in _WITH_KEPT_SETS:
        yield (
            f"decodes with {speculation}, under which SGLang does not tell the ids that top-p and top-k "
            "kept. Remove rollout.top_p and rollout.top_k, or the speculative decoding."
        )
    if len(rollout.stop_strings) > _MAX_STOP_STRINGS:
        yield f"takes at most {_MAX_STOP_STRINGS} stop strings. Shorten rollout.stop_strings."


def faults(info: ServerInfo, terms: Terms) -> Iterator[str]:
    """Like `conflicts`, and with what only a running server can tell."""
    rollout = terms.rollout
    yield from conflicts(info.parallelism, info.speculative_algorithm, terms)
    if terms.lora:
        yield from adapter_faults(info, terms.lora, terms.shape)
    if terms.records_routes:
        yield from route_faults(info)
    for reason in unknown_layouts(info, terms) if terms.is_packed else ():
        yield (
            f"cannot be shown to hold the trainer's FP8 codes and scales, because {reason}. Change that in "
            f"sglang.args, where experts need --moe-runner-backend triton, {OR_NO_FP8}"
        )
    for option, harm in UNSOUND_OPTIONS.items():
        if info.is_set(option):
            yield f"runs with --{option}, so {harm}. Start it without."
    if info.dtype not in ("auto", terms.dtype_name, {"float32": "float"}.get(terms.dtype_name)):
        yield (
            f"computes in {info.dtype}, and this run in {terms.dtype_name}. "
            f"Start it with --dtype {terms.dtype_name}, or set model.precision."
        )
    # Beyond the cache's room, SGLang would shorten a reply and call that its length limit.
    longest = min(info.max_req_input_len, info.max_total_num_tokens - 2 * info.page_size - 1)
    if longest < terms.context_tokens:
        yield (
            f"takes sequences of up to {longest} tokens, but a prompt and its reply may have "
            f"{terms.context_tokens}. Lower rollout.max_context_tokens, or give it more context and cache."
        )
    if _restricts(rollout) and info.sampling_mask_max_tokens < (kept := rollout.top_k or MAX_KEPT_TOKENS):
        yield f"cannot tell the {kept} ids that top-p and top-k may keep. Raise --sampling-mask-max-tokens."
    if rollout.take_turns and info.device != "cpu" and not info.is_set("enable-memory-saver"):
        yield "cannot free its cache for rollout.take_turns. Start it with --enable-memory-saver."


def _restricts(rollout: RolloutConfig) -> bool:
    return bool(rollout.top_k) or rollout.top_p < 1
