"""Which adapters SGLang can run, and the options that a server needs for one."""

import json
from collections.abc import Iterator

from milepost.config import RolloutConfig
from milepost.engines.sglang.lora.layout import AdapterLayout, leaf_of, target_of
from milepost.engines.sglang.wire import ServerInfo
from milepost.models import Architecture
from milepost.models.general.architecture import GeneralArchitecture

GENERAL_FAMILIES = ("gemma3_text", "olmo2", "olmoe", "phi3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl")
"""Those that were seen to agree with the trainer. SGLang reorders some others' rows, but no adapter's."""
_OF_ATTENTION, _OF_MLP = {"qkv_proj", "o_proj"}, {"gate_up_proj", "down_proj"}
_NATIVE = 'rollout.backend to "native".'


def adapter_refusals(layout: AdapterLayout, shape: Architecture, rollout: RolloutConfig) -> Iterator[str]:
    """Why no server could run it. Each continues a sentence about SGLang."""
    if isinstance(shape, GeneralArchitecture):
        family = "custom" if shape.blueprint.trusts_code else shape.blueprint.config.model_type
        if family not in GENERAL_FAMILIES:
            yield (
                f"is not known to apply an adapter to this {family} model as the trainer does. "
                f"Remove [lora], or set {_NATIVE}"
            )
    if shape.mixture and (others := [name for name in layout.trained if not _is_attentions(name)]):
        usable = list(dict.fromkeys(leaf_of(name) for name in layout.sizes if _is_attentions(name)))
        yield (
            f"is given no adapter on {others[0]}, since in a mixture an adapter on any MLP moves the experts "
            f"to kernels that are untried. Set lora.targets to {json.dumps(usable)}, or {_NATIVE}"
        )
    if rollout.kv_on_update == "keep":
        yield (
            "shares no cache between adapters, and so cannot keep a context through an update. "
            f'Set rollout.kv_on_update to "recompute", or {_NATIVE}'
        )


def adapter_options(layout: AdapterLayout, on_gpus: bool) -> list[str]:
    return [
        "--enable-lora",
        *("--max-lora-rank", str(layout.adapter.rank)),
        *("--lora-target-modules", *layout.targets),
        *("--max-device-loras", "2"),  # The base counts as one. By default it reserves memory for eight.
        *(() if on_gpus else ("--lora-backend", "torch_native")),
    ]


def adapter_faults(info: ServerInfo, layout: AdapterLayout, shape: Architecture) -> Iterator[str]:
    """Each continues a sentence about the server. What it infers from `--lora-paths` is left to the trial."""
    remedy = f"Start it with {' '.join(adapter_options(layout, info.device != 'cpu'))}"
    if not info.is_set("enable-lora"):
        yield f"takes no adapter. {remedy}"
    if (rank := info.value_of("max-lora-rank")) and rank < layout.adapter.rank:
        yield f"takes adapters of rank {rank} at most, and lora.rank is {layout.adapter.rank}. {remedy}"
    targets = set(map(target_of, info.value_of("lora-target-modules") or ()))
    if "all" in targets:
        targets = _OF_ATTENTION | _OF_MLP
    if targets and (missing := [target for target in layout.targets if target not in targets]):
        yield f"takes no adapter on {' or '.join(missing)}. {remedy}"
    if shape.mixture and targets >= _OF_MLP:
        yield f"runs its experts with the kernels for adapters, which are untried. {remedy}"
    if info.is_set("tokenizer-worker-num"):
        yield "has --tokenizer-worker-num, and only one worker would learn of each adapter. Leave that out."


def _is_attentions(matrix: str) -> bool:
    return target_of(matrix) in _OF_ATTENTION
