"""What a trainer's state takes, and how many tokens one forward and backward pass can hold beside it."""

from typing import NamedTuple

import torch

from milepost.config import TrainConfig
from milepost.models import Architecture, Decoder
from milepost.models.head import chunk_bytes

_USABLE_SHARE = 0.8
"""Allocators waste the rest."""
_AMPLE_TOKENS = {"cuda": 16384, "cpu": 2048}
"""Larger micro-batches take more memory for next to no speed."""
_SCANT_TOKENS = 2048
"""Smaller ones lose more to fixed costs and repeated prompts than recomputation takes."""


class Budget(NamedTuple):
    tokens: int
    """In a micro-batch."""
    tokens_without_recomputation: int


def state_bytes(architecture: Architecture, dtype: torch.dtype) -> int:
    """Master weights, gradient sums and two moments, and the model itself unless it is the masters."""
    return architecture.parameters * (16 + (0 if dtype == torch.float32 else dtype.itemsize))


def head_bytes(model: Decoder) -> int:
    """What a pass takes however few its tokens: a few chunks of logits, and the head's gradient."""
    return 3 * chunk_bytes(model.device) + 8 * model.head.numel()


def plan_budget(model: Decoder, config: TrainConfig, free_bytes: int) -> Budget:
    shape = model.architecture
    # What a layer saves: two sums and their norms, qkv before and after RoPE, attention, gate, up, product.
    values = (
        4 * shape.hidden_size + 2 * shape.qkv_size + shape.query_heads * shape.head_dim + 3 * shape.mlp_size
    )
    # The plain kernels work in fp32, and save their intermediates too.
    layer_bytes = values * (model.dtype.itemsize if model.device.type == "cuda" else 12)
    input_bytes = 2 * shape.hidden_size * model.dtype.itemsize
    usable = max(0, int((free_bytes - head_bytes(model)) * _USABLE_SHARE))

    plain = usable // ((shape.layers + 2) * layer_bytes)
    recomputed = usable // (shape.layers * input_bytes + 3 * layer_bytes)
    recompute = config.recompute_activations
    if recompute is None:
        recompute = plain < _SCANT_TOKENS
    fitting = recomputed if recompute else plain
    tokens = config.tokens_per_microbatch or max(1, min(fitting, _AMPLE_TOKENS[model.device.type]))
    return Budget(tokens, plain)
