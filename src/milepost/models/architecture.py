"""The shape of a decoder, read from a Hugging Face config."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from milepost.errors import InputError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_ROPE_SCALINGS = ("linear", "dynamic", "yarn", "longrope", "llama3")


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    key_heads: int
    head_dim: int
    windows: tuple[int | None, ...]
    """For each layer, its sliding window."""
    norm_eps: float
    head_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    rope_frequencies: tuple[float, ...]
    rope_gain: float
    context_tokens: int

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def group(self) -> int:
        """Query heads per key head."""
        return self.query_heads // self.key_heads

    @property
    def qkv_size(self) -> int:
        return (self.query_heads + 2 * self.key_heads) * self.head_dim

    @property
    def parameters(self) -> int:
        """Those of the matrices, which are all but a few."""
        layer = self.qkv_size + self.query_heads * self.head_dim + 3 * self.mlp_size
        return (self.layers * layer + self.vocab_size * (1 if self.tied_embeddings else 2)) * self.hidden_size


def read_architecture(config: Any) -> Architecture:
    """From the transformers config of one of `FAMILIES`."""
    family = config.model_type
    if config.hidden_act not in ("silu", "swish"):
        raise InputError(f"its activation is {config.hidden_act!r}, and only 'silu' is supported")
    if getattr(config, "quantization_config", None):
        raise InputError("it is quantised; use the bf16 release of the same model")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    frequencies, gain = _rope(config, head_dim)
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        query_heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=_windows(config),
        norm_eps=config.rms_norm_eps,
        head_norm=family == "qwen3",
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        tied_embeddings=config.tie_word_embeddings,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_gain=gain,
        context_tokens=_context_tokens(config),
    )


def _windows(config: Any) -> tuple[int | None, ...]:
    # transformers reads a Mistral config that lists its layers' types as "ministral".
    if config.model_type in ("qwen2", "qwen3", "ministral"):
        return tuple(
            config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types
        )
    return tuple(
        [config.sliding_window if config.model_type == "mistral" else None] * config.num_hidden_layers
    )


def _rope(config: Any, head_dim: int) -> tuple[torch.Tensor, float]:
    rope = config.rope_parameters
    if rope.get("partial_rotary_factor", 1) != 1:
        raise InputError("it rotates only a part of each head, which is not supported")
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim), 1.0
    if rope["rope_type"] not in _ROPE_SCALINGS:
        raise InputError(f"its RoPE scaling is {rope['rope_type']!r}; supported: {', '.join(_ROPE_SCALINGS)}")
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)


def _context_tokens(config: Any) -> int:
    """Dynamic and LongRoPE scaling stop where their frequencies would start to depend on the length.

    Past that point a token's keys change as the sequence grows, so no cache of them could be exact.
    """
    rope, limit = config.rope_parameters, int(config.max_position_embeddings)
    if rope["rope_type"] == "longrope":
        return int(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        return max(limit, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return limit
