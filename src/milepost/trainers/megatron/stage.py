"""One rank's part of a pipeline stage, as the module that Megatron Core's schedules run."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.enums import ModelType
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from milepost.hardware import upload
from milepost.kernels import Segments
from milepost.models import TokenScores, Wanted
from milepost.models.decoder import name_of_layer, rotation_table, scaled
from milepost.models.head import score_with_head, values_of
from milepost.models.latent import LatentArchitecture
from milepost.models.mixture import Choose
from milepost.trace import Ints
from milepost.trainers.megatron.attention import Surroundings, heads_of, make_attention
from milepost.trainers.megatron.maker import Maker
from milepost.trainers.megatron.sparse import Contexts
from milepost.trainers.packing import MicroBatch
from milepost.trainers.scoring import OwnRows

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Stage(nn.Module):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, maker: Maker, layers: range) -> None:
        super().__init__()
        self.shape, self.config = shape, _ = maker.shape, maker.grid.config
        self._grid, self._kernels, self._device = maker.grid, maker.kernels, maker.device
        self.pre_process, self.post_process = layers.start == 0, layers.stop == shape.layers
        self.share_embeddings_and_output_weights = shape.tied_embeddings
        has_embedding = self.pre_process or (self.post_process and shape.tied_embeddings)
        self.embedding = maker.table(_EMBEDDING) if has_embedding else None
        if self.embedding and shape.tied_embeddings and self._grid.ends:
            self.embedding.weight.shared_embedding = True  # Both ends then shard it alike, and can sum it.
        self.layers = nn.ModuleList(_Layer(maker, number) for number in layers)
        self._layer_numbers, self._rotations = layers, rotation_table(shape).to(maker.device)
        if self.post_process:
            self.norm = maker.copied({"model.norm.weight": shape.hidden_size})
            self.head = self.embedding if self.embedding and shape.tied_embeddings else maker.table(_HEAD)
            values = {"value_head.weight": 1}
            self.value_head = maker.copied(values, shape.hidden_size) if shape.is_critic else None
        self.parts = maker.parts
        self._received: Tensor | None = None

    @property
    def borrowed(self) -> Tensor | None:
        """A tied head, which is a copy of the first stage's embedding."""
        return self.embedding.weight if self.embedding and not self.pre_process else None

    def shared_embedding_or_output_weight(self) -> Tensor | None:
        return self.embedding.weight if self.embedding else None

    def set_input_tensor(self, received: Sequence[Tensor | None]) -> None:
        (self._received,) = received

    def forward(self, batch: MicroBatch, own: OwnRows, recompute: bool) -> Tensor:
        """This rank's `[rows, 1, hidden]` states: for the next stage, or else for the head."""
        shape, rows = self.shape, self._rows_of_tensor_group(len(batch.tokens))
        if self.pre_process:
            assert self.embedding
            tokens = upload(batch.tokens[rows].astype(np.int64), self._device)
            update = scaled(self.embedding(tokens[None])[:, 0], shape.embedding_gain)
        else:
            assert self._received is not None
            update, self._received = self._received[:, 0], None
        around, residual, chosen = self._surround(batch.segments, rows, own), torch.zeros_like(update), None
        mixtures = shape.mixture.layers if shape.mixture else ()
        for number, layer in zip(self._layer_numbers, self.layers, strict=True):
            choose = partial(own.route, mixtures.index(number)) if number in mixtures else None
            run = partial(checkpoint, layer, use_reentrant=False) if recompute else layer
            update, residual, chosen = run(update, residual, around, chosen, choose)
        if not self.post_process:
            return (update + residual)[:, None]
        normed, _ = self._kernels.add_norm(update, residual, self.norm, shape.norm_eps)
        return scaled(normed, shape.logit_gain)[:, None]

    def score(self, states: Tensor, own: OwnRows, wanted: Wanted) -> TokenScores:
        """With the whole head, so that a token's distribution is made in one place, as in an engine."""
        hidden = own.before_targets(states[:, 0])
        if self.value_head is not None:
            return values_of(hidden, self.value_head)
        head = tensor_parallel.gather_from_sequence_parallel_region(self.head.weight, group=self._grid.tensor)
        head = head[: self.shape.vocab_size] if len(head) > self.shape.vocab_size else head
        return score_with_head(head, self._kernels, hidden, own.targets, own.distributions, wanted)

    def _rows_of_tensor_group(self, rows: int) -> Ints:
        split, tensor = self._grid.rows, self._grid.tensor
        first = split.rank - tensor.rank()
        return np.concatenate([split._replace(rank=first + n).own_rows(rows) for n in range(tensor.size())])

    def _surround(self, segments: Segments, rows: Ints, own: OwnRows) -> Surroundings:
        shape, grid, device = self.shape, self._grid, self._device
        positions = (own.positions, upload(segments.positions()[rows].astype(np.int64), device))
        ours, groups = (F.embedding(each, self._rotations) for each in positions)
        if isinstance(shape, LatentArchitecture) and shape.indexer:
            own_rows = grid.rows.own_rows(int(segments.lengths.sum()))
            return Surroundings(ours, groups, None, Contexts(segments, own_rows, device))
        heads = heads_of(shape, grid.tensor.size(), self.config.params_dtype)
        return Surroundings(
            ours, groups, grid.context.plan_attention(self._kernels, segments, heads, device), None
        )


class _Layer(nn.Module):
    def __init__(self, maker: Maker, number: int) -> None:
        super().__init__()
        self._shape, self._kernels, name = maker.shape, maker.kernels, name_of_layer(number)
        hidden, mixture = maker.shape.hidden_size, maker.shape.mixture
        self.attention_norm = maker.copied({f"{name}input_layernorm.weight": hidden})
        self.attention = make_attention(maker, number, f"{name}self_attn")
        self.mlp_norm = maker.copied({f"{name}post_attention_layernorm.weight": hidden})
        self.mlp = maker.mixture(name) if mixture and number in mixture.layers else _Mlp(maker, f"{name}mlp")

    def forward(
        self,
        update: Tensor,
        residual: Tensor,
        around: Surroundings,
        chosen: Tensor | None,
        choose: Choose | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """As the decoder's. Recomputation gets the same arguments, and so replays the same experts."""
        add_norm, eps, gain = self._kernels.add_norm, self._shape.norm_eps, self._shape.update_gain
        normed, residual = add_norm(update, residual, self.attention_norm, eps)
        update, chosen = self.attention(normed, around, chosen)
        normed, residual = add_norm(scaled(update, gain), residual, self.mlp_norm, eps)
        return scaled(self.mlp(normed, choose) if choose else self.mlp(normed), gain), residual, chosen


class _Mlp(nn.Module):
    def __init__(self, maker: Maker, name: str) -> None:
        super().__init__()
        shape, self._swiglu = maker.shape, maker.kernels.swiglu
        outputs = {f"{name}.gate_proj": shape.mlp_size, f"{name}.up_proj": shape.mlp_size}
        self.gate_up = maker.split(shape.hidden_size, outputs, shape.mlp_bias)
        self.down = maker.joined(f"{name}.down_proj", shape.mlp_size, shape.hidden_size, shape.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down(self._swiglu(self.gate_up(x)))
        return result
