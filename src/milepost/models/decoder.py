"""The one decoder that both samples and trains."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from milepost.kernels import Attention, Cache, Heads, Kernels, Segments
from milepost.models.architecture import DecoderArchitecture
from milepost.models.lora.layers import Site
from milepost.models.mixture import Choose, Experts, MixtureLayer
from milepost.models.model import Model, Route, as_preferred
from milepost.models.network import Rows
from milepost.models.projection import Mlp, New, Part, Projection, all_of
from milepost.models.quantisation.plan import Stack


class Decoder(Model):
    architecture: DecoderArchitecture

    def __init__(
        self,
        architecture: DecoderArchitecture,
        kernels: Kernels,
        dtype: torch.dtype,
        device: torch.device,
        allocate: bool = True,
        frozen_as: torch.dtype | None = None,
    ) -> None:
        """Unless it is to `allocate` them, the tensors have shapes alone, ready to be sharded."""
        super().__init__(kernels, dtype, device, frozen_as)
        self.architecture = architecture
        vocab, hidden = architecture.vocab_size, architecture.hidden_size
        storage = device if allocate else torch.device("meta")
        base_as = frozen_as if architecture.adapter else None

        def new(*shape: int, frozen_as: torch.dtype | None = base_as) -> nn.Parameter:
            values = torch.empty(shape, dtype=frozen_as or dtype, device=storage)
            return nn.Parameter(values, requires_grad=not frozen_as)

        def new_layer(index: int) -> _Layer:
            mlp: Mlp | MixtureLayer
            if (mixture := architecture.mixture) and index in mixture.layers:
                mlp = MixtureLayer(hidden, mixture, kernels, new, partial(new, frozen_as=frozen_as), storage)
            else:
                mlp = Mlp("mlp", hidden, architecture.mlp_size, architecture.mlp_bias, kernels, new)
            layer = _Layer(architecture, mlp, kernels, new)
            if plan := architecture.quantisation:  # At once, so that only one layer ever has its full size.
                for product in layer.products():
                    product.quantise(plan, architecture.is_packed, name_of_layer(index))
            return layer

        self.embedding = new(vocab, hidden)
        self.layers = nn.ModuleList(map(new_layer, range(architecture.layers)))
        self.norm = new(hidden)
        self.head = self.embedding if architecture.tied_embeddings else new(vocab, hidden)
        self._rotations = rotation_table(architecture).to(device)
        self._add_parts(storage)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: Attention,
        recompute: bool = False,
        route: Route = as_preferred,
        cache: Cache | None = None,
    ) -> Tensor:
        """`[rows]` tokens and positions to `[rows, hidden]` states, ready for the head.

        Attention's slots are those of the cache, or without one the rows.
        """
        shape = self.architecture
        rotations = F.embedding(positions, self._rotations)
        update = scaled(F.embedding(tokens, self.embedding), shape.embedding_gain)
        residual = torch.zeros_like(update)
        mixtures = enumerate(shape.mixture.layers if shape.mixture else ())
        choosers = {index: partial(route, number) for number, index in mixtures}
        for index, (layer, window) in enumerate(zip(self.layers, shape.windows, strict=True)):
            run = partial(checkpoint, layer, use_reentrant=False) if recompute else layer
            own = Cache(cache.keys_values[index], cache.slots) if cache else None
            update, residual = run(update, residual, rotations, attention, own, window, choosers.get(index))
        return scaled(self.kernels.add_norm(update, residual, self.norm, shape.norm_eps)[0], shape.logit_gain)

    @property
    def heads(self) -> Heads:
        shape = self.architecture
        return Heads(shape.key_heads, shape.group, shape.head_dim, self.dtype)

    def plan_attention(self, segments: Segments) -> Attention:
        return self.kernels.plan_attention(segments, self.heads, self.device)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.product(hidden, self.head)

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.layers)

    def mixtures(self) -> Sequence[nn.Module]:
        return [module for module in self.modules() if isinstance(module, MixtureLayer)]

    def sites(self) -> Iterator[Site]:
        for name, layer in self._named_layers():
            yield from (site for product in layer.products() for site in product.sites(name))

    def stacks(self) -> Iterator[Stack]:
        """Every product that could be quantised."""
        for name, layer in self._named_layers():
            yield from (stack for product in layer.products() for stack in product.stacks(name))

    def for_engine(self) -> Self:
        if not (plan := self.architecture.quantisation):
            return super().for_engine()
        shape = replace(self.architecture, is_packed=True)
        model = type(self)(shape, self.kernels, self.dtype, self.device)
        model.load_weights(plan.pack(self.named_weights().items(), self.dtype, self.device))
        return model

    def _named_layers(self) -> Iterator[tuple[str, "_Layer"]]:
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, _Layer)
            yield name_of_layer(index), layer

    def _state(self) -> list[Tensor]:
        return [*self.parameters(), *self.buffers()]

    def _base_rows(self) -> Mapping[str, Rows]:
        parts = {"model.embed_tokens.weight": all_of(self.embedding), "model.norm.weight": all_of(self.norm)}
        if not self.architecture.tied_embeddings:
            parts["lm_head.weight"] = all_of(self.head)
        for name, layer in self._named_layers():
            parts |= layer.named_parts(name)
        numbers = {id(tensor): number for number, tensor in enumerate(self.tensors())}
        return {name: Rows(numbers[id(tensor)], *rows) for name, (tensor, *rows) in parts.items()}

    def _hollow(self, dtype: torch.dtype) -> Self:
        return type(self)(self.architecture, self.kernels, dtype, self.device, False, self.frozen_as)


class _Layer(nn.Module):
    def __init__(
        self, shape: DecoderArchitecture, mlp: Mlp | MixtureLayer, kernels: Kernels, new: New
    ) -> None:
        super().__init__()
        self.shape, self.kernels = shape, kernels
        hidden = shape.hidden_size
        queries, keys = shape.query_heads * shape.head_dim, shape.key_heads * shape.head_dim

        self.attention_norm = new(hidden)
        qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        self.qkv = Projection(hidden, qkv, shape.qkv_bias, kernels, new)
        self.head_norms = new(2 * shape.head_dim) if shape.head_norm else None
        self.output = Projection(queries, {"self_attn.o_proj": hidden}, shape.output_bias, kernels, new)
        self.mlp_norm = new(hidden)
        self.mlp = mlp

    def forward(
        self,
        update: Tensor,
        residual: Tensor,
        rotations: Tensor,
        attention: Attention,
        cache: Cache | None,
        window: int | None,
        choose: Choose | None,
    ) -> tuple[Tensor, Tensor]:
        """The state travels as two terms, because adding them is fused into the next norm."""
        shape, kernels = self.shape, self.kernels
        normed, residual = kernels.add_norm(update, residual, self.attention_norm, shape.norm_eps)
        qkv = self.qkv(normed).unflatten(1, (-1, shape.head_dim))
        inputs = kernels.rotate(qkv, rotations, shape.query_heads, self.head_norms, shape.norm_eps, cache)
        update = scaled(self.output(attention(*inputs, window).flatten(1)), shape.update_gain)

        normed, residual = kernels.add_norm(update, residual, self.mlp_norm, shape.norm_eps)
        return scaled(self.mlp(normed, choose) if choose else self.mlp(normed), shape.update_gain), residual

    def products(self) -> list[Projection | Experts]:
        return [module for module in self.modules() if isinstance(module, Projection | Experts)]

    def named_parts(self, layer: str) -> dict[str, Part]:
        parts = {
            "input_layernorm.weight": all_of(self.attention_norm),
            "post_attention_layernorm.weight": all_of(self.mlp_norm),
        }
        if self.head_norms is not None:
            dim = self.shape.head_dim
            parts["self_attn.q_norm.weight"] = (self.head_norms, 0, dim)
            parts["self_attn.k_norm.weight"] = (self.head_norms, dim, 2 * dim)
        parts = {layer + name: part for name, part in parts.items()}
        for module in (self.qkv, self.output, self.mlp):
            parts |= module.named_parts(layer)
        return parts


def name_of_layer(layer: int) -> str:
    return f"model.layers.{layer}."


def scaled(x: Tensor, gain: float) -> Tensor:
    return x if gain == 1 else x * gain


def rotation_table(architecture: DecoderArchitecture) -> Tensor:
    """`[positions, rotated dimensions]` in fp32: cosines, then sines."""
    positions = torch.arange(architecture.context_tokens, dtype=torch.float32)
    angles = torch.outer(positions, torch.tensor(architecture.rope_frequencies, dtype=torch.float32))
    return torch.cat([angles.cos(), angles.sin()], dim=1) * architecture.rope_gain
