"""Rotary position embedding, with Qwen3's per-head norm."""

import torch
import torch.nn.functional as F
from torch import Tensor

from milepost.kernels.protocol import Cache


def rotate(
    qkv: Tensor, rotations: Tensor, query_heads: int, norm: Tensor | None, eps: float, cache: Cache | None
) -> tuple[Tensor, Tensor]:
    _, heads, dim = qkv.shape
    key_heads = (heads - query_heads) // 2
    turned, values = qkv.float().split([query_heads + key_heads, key_heads], dim=1)
    if norm is not None:
        weights = norm.float().view(2, dim).repeat_interleave(torch.tensor([query_heads, key_heads]), dim=0)
        turned = F.rms_norm(turned, [dim], eps=eps) * weights
    cos, sin = rotations[:, None].chunk(2, dim=-1)
    first, second, rest = turned.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
    queries, keys_values = torch.cat([turned, values], dim=1).to(qkv.dtype).tensor_split([query_heads], dim=1)
    return queries, cache.keys_values.index_copy_(0, cache.slots, keys_values) if cache else keys_values
