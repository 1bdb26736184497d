"""A dense model's floor on Hopper: the time of its bytes at full bandwidth, plus that of its operations.

Nothing is counted twice: a group's prompt is computed and read once, and no activation is computed again.
"""

import torch

OPERATIONS_PER_S = 790e12
"""What a large bf16 product reaches on an H100 or H200, as the bandwidths are what a large copy reaches."""


BYTES_PER_S = {"H100": 3.0e12, "H200": 4.3e12}
CARD = "H200" if torch.cuda.is_available() and "H200" in torch.cuda.get_device_name() else "H100"


def forward_operations(shape, groups, samples, prompt_tokens, new_tokens):
    """In products, and in attention."""
    body, head = _weights(shape)
    drawn = groups * samples * new_tokens
    pairs = groups * prompt_tokens**2 / 2 + drawn * (prompt_tokens + new_tokens / 2)
    products = 2 * (body * (groups * prompt_tokens + drawn) + head * drawn)
    return products, 4 * pairs * shape["num_hidden_layers"] * shape["num_attention_heads"] * shape["head_dim"]


def rollout_floor(shape, groups, samples, prompt_tokens, new_tokens):
    """Each pass reads every key, and takes the longer of reading the weights and multiplying by them."""
    weights = sum(_weights(shape))
    token_bytes = 4 * shape["num_hidden_layers"] * shape["num_key_value_heads"] * shape["head_dim"]
    keys_s = groups * (prompt_tokens + samples * new_tokens / 2) * token_bytes / BYTES_PER_S[CARD]
    products_s = max(2 * weights / BYTES_PER_S[CARD], 2 * weights * groups * samples / OPERATIONS_PER_S)
    prefill_s = sum(forward_operations(shape, groups, samples, prompt_tokens, 0)) / OPERATIONS_PER_S
    return prefill_s + new_tokens * (keys_s + products_s)


def training_floor(shape, *work):
    """The backward pass has two products for each forward one."""
    return 3 * sum(forward_operations(shape, *work)) / OPERATIONS_PER_S


def step_floor(shape, *work):
    return rollout_floor(shape, *work), training_floor(shape, *work)


def describe_floor(seconds, floor_s):
    return f"That is {seconds / floor_s:.2f}x the floor of {floor_s:.2f} s on an {CARD}"


def _weights(shape):
    """In the layers' products, and in the head."""
    heads = 2 * (shape["num_attention_heads"] + shape["num_key_value_heads"])
    layer = shape["hidden_size"] * (heads * shape["head_dim"] + 3 * shape["intermediate_size"])
    return layer * shape["num_hidden_layers"], shape["vocab_size"] * shape["hidden_size"]
