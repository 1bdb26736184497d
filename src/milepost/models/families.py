"""From a Hugging Face config to the shape of a decoder."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from milepost.errors import InputError
from milepost.models.architecture import DecoderArchitecture, DecoderMixture, ExpertNames

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral", "granitemoe", "glm4_moe")
ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")
_MAX_EXPERTS = 2**15

_USUAL_NAMES = ExpertNames(
    "mlp.gate.weight", *(f"mlp.experts.{{}}.{part}_proj.weight" for part in ("gate", "up", "down"))
)
_MIXTRAL_NAMES = ExpertNames(
    "block_sparse_moe.gate.weight", *(f"block_sparse_moe.experts.{{}}.w{n}.weight" for n in (1, 3, 2))
)
_GRANITE_NAMES = ExpertNames(
    "block_sparse_moe.router.layer.weight",
    "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.output_linear.weight",
    "block_sparse_moe.experts",
)


def read_architecture(config: Any) -> DecoderArchitecture | None:
    """None for a model that the decoder does not compute."""
    family = config.model_type
    # transformers reads a Mistral config that lists its layers' types as "ministral".
    if family not in (*FAMILIES, "ministral") or config.hidden_act not in ("silu", "swish"):
        return None
    rope = config.rope_parameters
    if rope["rope_type"] not in ROPE_TYPES or (
        rope.get("partial_rotary_factor", 1) != 1 and family != "glm4_moe"
    ):
        return None
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention_bias = family in ("llama", "qwen3", "qwen3_moe", "granitemoe") and config.attention_bias
    frequencies, gain = read_rope(config, head_dim)
    mixture = read_mixture(config)
    others, experts = _count_parameters(config, head_dim, mixture)
    shape = DecoderArchitecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        query_heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=_windows(config),
        norm_eps=config.rms_norm_eps,
        head_norm=family in ("qwen3", "qwen3_moe") or (family == "glm4_moe" and config.use_qk_norm),
        qkv_bias=attention_bias or family == "qwen2" or (family == "glm4_moe" and config.attention_bias),
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        tied_embeddings=config.tie_word_embeddings,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_gain=gain,
        context_tokens=context_tokens_of(config),
        layers=config.num_hidden_layers,
        parameters=others + experts,
        expert_parameters=experts,
        mixture=mixture,
        packs_trees=True,
    )
    return _with_granites_gains(shape, config) if family == "granitemoe" else shape


def _count_parameters(config: Any, head_dim: int, mixture: DecoderMixture | None) -> tuple[int, int]:
    """Of the matrices: all but the routed experts, and those."""
    layers, sparse = config.num_hidden_layers, len(mixture.layers) if mixture else 0
    rows = config.vocab_size * (1 if config.tie_word_embeddings else 2)
    rows += layers * 2 * (config.num_attention_heads + config.num_key_value_heads) * head_dim
    rows += (layers - sparse) * 3 * config.intermediate_size
    if not mixture:
        return rows * config.hidden_size, 0
    rows += sparse * (mixture.experts + 3 * mixture.shared_size)
    return rows * config.hidden_size, sparse * mixture.experts * 3 * mixture.expert_size * config.hidden_size


def _with_granites_gains(shape: DecoderArchitecture, config: Any) -> DecoderArchitecture:
    # RoPE multiplies queries and keys in fp32 anyway, so attention's own scale costs nothing there.
    score_gain = config.attention_multiplier * math.sqrt(shape.head_dim)
    return dataclasses.replace(
        shape,
        rope_gain=shape.rope_gain * math.sqrt(score_gain),
        embedding_gain=config.embedding_multiplier,
        update_gain=config.residual_multiplier,
        logit_gain=1 / config.logits_scaling,
    )


def read_mixture(config: Any) -> DecoderMixture | None:
    return _checked(_mixture(config))


def _mixture(config: Any) -> DecoderMixture | None:
    layers = range(config.num_hidden_layers)

    def mixture(layers: Any, size: int, names: ExpertNames, **more: Any) -> DecoderMixture:
        return DecoderMixture(
            layers=tuple(layers),
            experts=config.num_local_experts,
            chosen=config.num_experts_per_tok,
            expert_size=size,
            names=names,
            **more,
        )

    match config.model_type:
        case "mixtral":
            return mixture(layers, config.intermediate_size, _MIXTRAL_NAMES)
        case "granitemoe":
            return mixture(layers, config.intermediate_size, _GRANITE_NAMES)
        case "qwen3_moe":
            step, dense = config.decoder_sparse_step, config.mlp_only_layers
            sparse = [n for n in layers[step - 1 :: step] if n not in dense and config.num_local_experts]
            return mixture(
                sparse, config.moe_intermediate_size, _USUAL_NAMES, normalized=config.norm_topk_prob
            )
        case "glm4_moe" | "deepseek_v3" | "glm_moe_dsa":
            kinds = config.mlp_layer_types if config.model_type == "glm_moe_dsa" else None
            return mixture(
                [n for n in layers if kinds[n] == "sparse"]
                if kinds
                else layers[config.first_k_dense_replace :],
                config.moe_intermediate_size,
                _USUAL_NAMES,
                normalized=config.norm_topk_prob,
                gain=config.routed_scaling_factor,
                affinity="sigmoid",
                groups=config.n_group,
                chosen_groups=config.topk_group,
                shared_size=config.moe_intermediate_size * config.n_shared_experts,
            )
    return None


def _checked(mixture: DecoderMixture | None) -> DecoderMixture | None:
    if not mixture or not mixture.layers:
        return None
    group_size, rest = divmod(mixture.experts, mixture.groups)
    if rest or not 0 < mixture.chosen <= group_size * min(mixture.chosen_groups, mixture.groups):
        raise InputError(
            f"its tokens cannot choose {mixture.chosen} of {mixture.experts} experts, "
            f"from {mixture.chosen_groups} of {mixture.groups} equal groups"
        )
    if mixture.experts > _MAX_EXPERTS:
        raise InputError(
            f"it has {mixture.experts} experts to a layer, and at most {_MAX_EXPERTS} are supported"
        )
    return mixture


def unstacked(mixture: DecoderMixture, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A weight under its family's usual names, if it was saved as transformers holds it in memory."""
    found = re.fullmatch(r"(model\.layers\.\d+\.)(?:mlp|block_sparse_moe)\.(.*)", name)
    layer, part, names = *(found.groups() if found else ("", "")), mixture.names
    stacks = {"experts.gate_up_proj": (names.gate, names.up), "experts.down_proj": (names.down,)}
    if part in ("gate.weight", "router.weight"):
        yield layer + names.router, tensor
    elif part not in stacks or tensor.ndim != 3:
        yield name, tensor
    elif names.are_stacked:
        yield layer + stacks[part][0], tensor
    else:
        for number, expert in enumerate(tensor):
            for own, rows in zip(stacks[part], expert.tensor_split(len(stacks[part])), strict=True):
                yield layer + own.format(number), rows


def _windows(config: Any) -> tuple[int | None, ...]:
    if config.model_type in ("qwen2", "qwen3", "ministral"):
        return tuple(
            config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types
        )
    window = config.sliding_window if config.model_type in ("mistral", "mixtral", "qwen3_moe") else None
    return tuple([window] * config.num_hidden_layers)


def read_rope(config: Any, head_dim: int) -> tuple[torch.Tensor, float]:
    rope = config.rope_parameters
    part = rope.get("partial_rotary_factor", 1)
    if rope["rope_type"] == "default":
        dim = int(head_dim * part)
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)


def context_tokens_of(config: Any) -> int:
    """Dynamic and LongRoPE scaling stop where their frequencies would start to depend on the length.

    Past that point a token's keys change as the sequence grows, so no cache of them could be exact.
    It is 0 for a model that names no limit.
    """
    limit = getattr(config, "max_position_embeddings", None) or 0
    ropes = getattr(config, "rope_parameters", None) or {}
    # Some models have one for each type of layer.
    each = [rope for rope in ropes.values() if isinstance(rope, dict)] or [ropes]
    return min(_reach_of(rope, int(limit)) for rope in each) if limit > 0 else 0


def _reach_of(rope: dict[str, Any], limit: int) -> int:
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(limit, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return limit
