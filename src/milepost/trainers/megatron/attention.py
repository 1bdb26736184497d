"""The three kinds of attention, each with its heads divided over a tensor group."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from milepost.kernels import Attention, Heads
from milepost.models.architecture import DecoderArchitecture
from milepost.models.latent import Indexer, LatentArchitecture
from milepost.trainers.megatron import sparse
from milepost.trainers.megatron.maker import Maker

_INDEXER_EPS = 1e-6


class Surroundings(NamedTuple):
    """What all the layers need of one micro-batch."""

    own_rotations: Tensor
    """Of this rank's rows."""
    rotations: Tensor
    """Of its tensor group's."""
    attention: Attention | None
    contexts: sparse.Contexts | None
    """In the place of that, for sparse attention."""


Attended = tuple[Tensor, Tensor | None]
"""The result, and the rows that sparse attention saw, which a later layer may see too."""


def heads_of(shape: DecoderArchitecture, tensor_ranks: int, dtype: torch.dtype) -> Heads:
    """As the attention kernel takes them, which has one size for keys and values."""
    dim = max(shape.head_dim, shape.value_dim) if isinstance(shape, LatentArchitecture) else shape.head_dim
    return Heads(shape.key_heads // tensor_ranks, shape.group, dim, dtype)


def make_attention(maker: Maker, layer: int, name: str) -> nn.Module:
    if not isinstance(shape := maker.shape, LatentArchitecture):
        return _Grouped(maker, layer, name)
    return _Sparse(maker, shape, layer, name) if shape.indexer else _Dense(maker, shape, name)


class _Grouped(nn.Module):
    def __init__(self, maker: Maker, layer: int, name: str) -> None:
        super().__init__()
        self._shape = shape = maker.shape
        self._kernels, self._window = maker.kernels, shape.windows[layer]
        self._query_heads = shape.query_heads // maker.grid.tensor.size()
        queries, keys = shape.query_heads * shape.head_dim, shape.key_heads * shape.head_dim
        outputs = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self.qkv = maker.split(shape.hidden_size, outputs, shape.qkv_bias)
        norms = {f"{name}.{kind}_norm.weight": shape.head_dim for kind in "qk"}
        self.head_norms = maker.copied(norms) if shape.head_norm else None
        self.output = maker.joined(f"{name}.o_proj", queries, shape.hidden_size, shape.output_bias)

    def forward(self, x: Tensor, around: Surroundings, _: None) -> Attended:
        assert around.attention
        qkv, eps = self.qkv(x).unflatten(1, (-1, self._shape.head_dim)), self._shape.norm_eps
        inputs = self._kernels.rotate(qkv, around.rotations, self._query_heads, self.head_norms, eps, None)
        return self.output(around.attention(*inputs, self._window).flatten(1)), None


class _Latent(nn.Module):
    """DeepSeek-V2's multi-head latent attention. Each rank makes the latents of its own rows."""

    def __init__(self, maker: Maker, shape: LatentArchitecture, name: str) -> None:
        super().__init__()
        self._shape, self._grid = shape, maker.grid
        hidden, heads, rank = shape.hidden_size, shape.query_heads, shape.query_rank
        if rank:
            self.query_down = maker.projection(hidden, {f"{name}.q_a_proj": rank}, shape.qkv_bias)
            self.query_norm = maker.copied({f"{name}.q_a_layernorm.weight": rank})
        queries = {f"{name}.{'q_b_proj' if rank else 'q_proj'}": heads * shape.head_dim}
        self.query_up = maker.split(rank or hidden, queries)
        latent = {f"{name}.kv_a_proj_with_mqa": shape.latent_rank + shape.rotated_dim}
        self.down = maker.projection(hidden, latent, shape.qkv_bias)
        self.norm = maker.copied({f"{name}.kv_a_layernorm.weight": shape.latent_rank})
        self.up = maker.split(
            shape.latent_rank, {f"{name}.kv_b_proj": heads * (shape.plain_dim + shape.value_dim)}
        )
        self.output = maker.joined(f"{name}.o_proj", heads * shape.value_dim, hidden, shape.output_bias)

    def query_latents(self, x: Tensor) -> Tensor:
        return self._normed(self.query_down(x), self.query_norm) if self._shape.query_rank else x

    def queries(self, latents: Tensor, around: Surroundings) -> tuple[Tensor, Tensor]:
        """Their plain and their rotated dimensions."""
        shape = self._shape
        queries = self.query_up(latents).unflatten(1, (-1, shape.head_dim))
        plain, rotated = queries.split([shape.plain_dim, shape.rotated_dim], -1)
        return plain, _rotate(rotated, around.rotations, shape.is_interleaved)

    def key_latents(self, x: Tensor, around: Surroundings) -> tuple[Tensor, Tensor]:
        """With the rotated dimensions, which all the heads' keys share."""
        shape = self._shape
        latents, rotated = self.down(x).split([shape.latent_rank, shape.rotated_dim], -1)
        rotated = _rotate(rotated[:, None], around.own_rotations, shape.is_interleaved)
        return self._normed(latents, self.norm), rotated[:, 0]

    def _normed(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x.float(), weight.shape, weight.float(), self._shape.norm_eps).to(x.dtype)


class _Dense(_Latent):
    def forward(self, x: Tensor, around: Surroundings, _: None) -> Attended:
        assert around.attention
        shape, dim = self._shape, heads_of(self._shape, 1, x.dtype).dim
        queries = torch.cat(self.queries(self.query_latents(x), around), -1)
        queries = queries * (shape.score_scale * math.sqrt(dim))  # The kernel divides by that root.
        latents, rotated = self.key_latents(x, around)
        by_head = self.up(latents).unflatten(1, (queries.shape[1], -1))
        plain, values = by_head.split([shape.plain_dim, shape.value_dim], -1)
        shared = _gathered(rotated, self._grid.tensor)[:, None].expand(-1, queries.shape[1], -1)
        keys = torch.cat([plain, shared], -1)
        queries, keys, values = (F.pad(own, (0, dim - own.shape[-1])) for own in (queries, keys, values))
        result = around.attention(queries, torch.cat([keys, values], 1), None)
        return self.output(result[..., : shape.value_dim].flatten(1)), None


class _Sparse(_Latent):
    """Queries meet the latents themselves, so those are all that a sequence's ranks exchange."""

    def __init__(self, maker: Maker, shape: LatentArchitecture, layer: int, name: str) -> None:
        super().__init__(maker, shape, name)
        assert shape.indexer
        has_own = layer in shape.indexer.layers
        self.indexer = _Indexer(maker, shape, shape.indexer, f"{name}.indexer") if has_own else None

    def forward(self, x: Tensor, around: Surroundings, chosen: Tensor | None) -> Attended:
        shape, query_latents = self._shape, self.query_latents(x)
        chosen = self.indexer(x, query_latents, around) if self.indexer else chosen
        assert chosen is not None
        plain, rotated = self.queries(query_latents, around)
        by_head = self.up.linear.weight.unflatten(0, (plain.shape[1], -1))
        to_keys, to_values = by_head.split([shape.plain_dim, shape.value_dim], 1)
        queries = torch.cat([torch.einsum("rhd,hdl->rhl", plain, to_keys), rotated], -1)
        latents = _gathered(torch.cat(self.key_latents(x, around), -1), self._grid.rows.group)
        mixed = sparse.attend(queries, latents, chosen, shape.latent_rank, shape.score_scale)
        return self.output(torch.einsum("rhl,hdl->rhd", mixed, to_values).flatten(1)), chosen


class _Indexer(nn.Module):
    """Its choice has no gradient. Weight decay only scales its scores, which leaves their order."""

    def __init__(self, maker: Maker, shape: LatentArchitecture, indexer: Indexer, name: str) -> None:
        super().__init__()
        assert shape.query_rank
        self._indexer, self._grid, self._rotated_dim = indexer, maker.grid, shape.rotated_dim
        self.queries = maker.projection(shape.query_rank, {f"{name}.wq_b": indexer.heads * indexer.dim})
        self.key = maker.projection(shape.hidden_size, {f"{name}.wk": indexer.dim})
        self.norm = maker.copied({f"{name}.k_norm.{kind}": indexer.dim for kind in ("weight", "bias")})
        self.shares = maker.copied({f"{name}.weights_proj.weight": indexer.heads}, shape.hidden_size)

    @torch.no_grad()
    def forward(self, x: Tensor, query_latents: Tensor, around: Surroundings) -> Tensor:
        """For each of the tensor group's rows."""
        assert around.contexts
        dim, (weight, bias) = self._indexer.dim, self.norm.chunk(2)
        key = F.layer_norm(self.key(x), [dim], weight, bias, _INDEXER_EPS)
        heads = torch.cat([self.queries(query_latents), key], 1).unflatten(1, (-1, dim))
        rotated, plain = heads.tensor_split([self._rotated_dim], -1)
        heads = torch.cat([_rotate(rotated, around.own_rotations, is_interleaved=True), plain], -1)
        shares, keys = (
            F.linear(x.float(), self.shares.float()),
            _gathered(heads[:, -1], self._grid.rows.group),
        )
        chosen = around.contexts.choose(heads[:, :-1], shares, keys, self._indexer.chosen)
        return _gathered(chosen, self._grid.tensor)


def _gathered(rows: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Every rank's in turn. Each uses them otherwise, so their gradients are summed."""
    every: Tensor = tensor_parallel.gather_from_sequence_parallel_region(rows.contiguous(), group=group)
    return every


def _rotate(heads: Tensor, rotations: Tensor, is_interleaved: bool) -> Tensor:
    """Interleaved pairs come out as halves, in queries and keys alike."""
    cos, sin = rotations[:, None].chunk(2, -1)
    first, second = (heads[..., 0::2], heads[..., 1::2]) if is_interleaved else heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)
