"""The shapes of DeepSeek-V3 and GLM-5, whose keys and values come from one short vector a token."""

import math
from dataclasses import dataclass
from typing import Any

from milepost.models.architecture import Architecture, DecoderArchitecture
from milepost.models.families import ROPE_TYPES, read_mixture, read_rope
from milepost.models.general.architecture import GeneralArchitecture
from milepost.models.general.blueprint import LATENT_FAMILIES


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """It chooses the tokens that each token attends to, as in DeepSeek-V3.2."""

    heads: int
    dim: int
    chosen: int
    layers: tuple[int, ...]
    """Those that have one. Any other attends to what the last of these chose."""


@dataclass(frozen=True, kw_only=True)
class LatentArchitecture(DecoderArchitecture):
    """`head_dim` is a query's: `plain_dim`, and then `rotated_dim`. `qkv_bias` is that of the two latents."""

    query_rank: int | None
    latent_rank: int
    plain_dim: int
    rotated_dim: int
    value_dim: int
    is_interleaved: bool
    """Whether RoPE turns neighbouring dimensions, or else one of each half."""
    score_scale: float
    indexer: Indexer | None


def read_latent(shape: Architecture) -> LatentArchitecture | None:
    """None for any other model."""
    if not isinstance(shape, GeneralArchitecture) or shape.blueprint.trusts_code:
        return None
    config = shape.blueprint.config
    if config.model_type not in LATENT_FAMILIES or config.hidden_act not in ("silu", "swish"):
        return None
    if config.rope_parameters["rope_type"] not in ROPE_TYPES:
        return None
    frequencies, gain = read_rope(config, config.qk_rope_head_dim)
    head_dim, indexer = config.qk_nope_head_dim + config.qk_rope_head_dim, _indexer(config)
    return LatentArchitecture(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        mlp_size=config.intermediate_size,
        query_heads=shape.query_heads,
        key_heads=shape.query_heads,
        head_dim=head_dim,
        layers=shape.layers,
        tied_embeddings=shape.tied_embeddings,
        context_tokens=shape.context_tokens,
        parameters=shape.parameters,
        expert_parameters=shape.expert_parameters,
        mixture=read_mixture(config),
        packs_trees=True,
        is_critic=shape.is_critic,
        windows=(None,) * shape.layers,
        norm_eps=config.rms_norm_eps,
        head_norm=False,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=False,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_gain=gain,
        query_rank=config.q_lora_rank,
        latent_rank=config.kv_lora_rank,
        plain_dim=config.qk_nope_head_dim,
        rotated_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        is_interleaved=bool(indexer or config.rope_interleave),
        score_scale=_yarn_gain(config.rope_parameters) ** 2 / math.sqrt(head_dim),
        indexer=indexer,
    )


def _indexer(config: Any) -> Indexer | None:
    if config.model_type != "glm_moe_dsa":
        return None
    return Indexer(
        heads=config.index_n_heads,
        dim=config.index_head_dim,
        chosen=config.index_topk,
        layers=tuple(n for n in range(config.num_hidden_layers) if config.indexer_types[n] != "shared"),
    )


def _yarn_gain(rope: dict[str, Any]) -> float:
    """DeepSeek's, on all of a head's dimensions."""
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim") or rope["factor"] <= 1:
        return 1.0
    return float(1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"]))
