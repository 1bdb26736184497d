"""Makes a rank's modules, and notes which box of which Hugging Face weight each of their tensors holds.

Between two layers, each rank of a tensor group has its own rows. A `split` product takes those, and gives
this rank's outputs for the whole group's rows. A `joined` one leads back.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.fp8_utils import get_fp8_context
from torch import Tensor, nn

from milepost.kernels import Kernels
from milepost.models.architecture import DecoderArchitecture
from milepost.models.mixture import Experts, MixtureLayer
from milepost.models.projection import Projection
from milepost.trainers.experts import DealtExperts
from milepost.trainers.megatron.grid import Grid
from milepost.trainers.megatron.parts import Box, Part, width_of

_FP8_ROWS = 128
"""Transformer Engine's blockwise products take whole blocks of tokens."""


def is_copied(tensor: Tensor) -> bool:
    """Over a tensor group, whose ranks each see their own rows. Megatron Core sums such gradients."""
    return getattr(tensor, "sequence_parallel", False)


def is_expert(tensor: Tensor) -> bool:
    """Megatron Core sums such gradients over the ranks that hold the same experts."""
    return not getattr(tensor, "allreduce", True)


class Maker:
    def __init__(
        self,
        shape: DecoderArchitecture,
        grid: Grid,
        kernels: Kernels,
        device: torch.device,
        freezes_experts: bool,
    ) -> None:
        self.shape, self.grid, self.kernels, self.device = shape, grid, kernels, device
        self.dtype: torch.dtype = grid.config.params_dtype
        self.parts: list[Part] = []
        self._freezes_experts = freezes_experts

    def copied(self, rows: Mapping[str, int], *columns: int) -> nn.Parameter:
        """These whole weights, one under another."""
        parameter = self._new(sum(rows.values()), *columns)
        self._note_rows(parameter, {name: range(count) for name, count in rows.items()})
        return parameter

    def projection(self, inputs: int, outputs: dict[str, int], bias: bool = False) -> Projection:
        """Of this rank's own rows, with whole weights."""
        module = Projection(inputs, outputs, bias, self.kernels, self._new)
        for name, (tensor, start, end) in module.named_parts("").items():
            self._note(name, tensor, range(end - start), start)
        return module

    def split(self, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> "Product":
        linear = self._linear(
            "ColumnParallelLinear", inputs, sum(outputs.values()), bias, gather_output=False
        )
        for kind in ("weight", "bias")[: 1 + bias]:
            own = {f"{name}.{kind}": self._share_of(rows) for name, rows in outputs.items()}
            self._note_rows(getattr(linear, kind), own)
        return Product(linear, self._in_fp8(*outputs), 1, self.grid.tensor.size())

    def joined(self, name: str, inputs: int, outputs: int, bias: bool = False) -> "Product":
        linear = self._linear("RowParallelLinear", inputs, outputs, bias, input_is_parallel=True)
        self.parts.append(
            Part(Box(f"{name}.weight", range(outputs), self._share_of(inputs)), linear.weight, 0)
        )
        if bias:
            linear.bias.sequence_parallel = True
            self._note(f"{name}.bias", linear.bias, range(outputs))
        return Product(linear, self._in_fp8(name), self.grid.tensor.size(), 1)

    def table(self, name: str) -> Any:
        """An embedding. Rows of zeros fill the last rank's share, and belong to no weight."""
        vocabulary, ranks = self.shape.vocab_size, self.grid.tensor.size()
        padded = -(-vocabulary // ranks) * ranks
        table = tensor_parallel.VocabParallelEmbedding(
            padded,
            self.shape.hidden_size,
            init_method=nn.init.zeros_,
            reduce_scatter_embeddings=True,
            config=self.grid.config,
        )
        nn.init.zeros_(table.weight)
        own = self._share_of(padded)
        self._note(name, table.weight, range(own.start, min(own.stop, vocabulary)))
        return table

    def mixture(self, layer: str) -> MixtureLayer:
        """The decoder's own, for this rank's rows, with its share of the experts."""
        assert self.shape.mixture
        hollow = partial(self._new, device=torch.device("meta"))
        module = MixtureLayer(
            self.shape.hidden_size, self.shape.mixture, self.kernels, self._new, hollow, self.device
        )
        if plan := self.shape.quantisation:
            for product in (own for own in module.modules() if isinstance(own, Projection | Experts)):
                product.quantise(plan, False, layer)
        parts, experts, group = module.named_parts(layer), module.experts, self.grid.experts
        attributes = {id(whole): attribute for attribute, whole in experts.named_parameters()}
        if group.size() > 1:
            module.experts = DealtExperts(experts, group)
        for own in (
            experts.to_empty(device=self.device).requires_grad_(not self._freezes_experts).parameters()
        ):
            vars(own).update(allreduce=False, sequence_parallel=False)
        for name, (whole, start, end) in parts.items():
            tensor = getattr(experts, attributes[id(whole)]) if id(whole) in attributes else whole
            first = group.rank() * len(tensor) if id(whole) in attributes else 0
            if rows := range(max(start, first) - start, min(end, first + len(tensor)) - start):
                self._note(name, tensor, rows, rows.start + start - first)
        if module.bias is not None:
            vars(module.bias).update(sequence_parallel=True)
        return module

    def _new(self, *shape: int, device: torch.device | None = None) -> nn.Parameter:
        parameter = nn.Parameter(torch.empty(shape, dtype=self.dtype, device=device or self.device))
        vars(parameter).update(sequence_parallel=True)
        return parameter

    def _linear(self, kind: str, inputs: int, outputs: int, bias: bool, **more: bool) -> Any:
        if self.grid.uses_transformer_engine:
            from megatron.core.extensions import transformer_engine

            make = getattr(transformer_engine, f"TE{kind}")
        else:
            make = getattr(tensor_parallel, kind)
        usual = {"init_method": nn.init.zeros_, "skip_bias_add": False, "is_expert": False}
        return make(inputs, outputs, config=self.grid.config, bias=bias, **usual, **more)

    def _in_fp8(self, name: str, *_: str) -> bool:
        plan = self.shape.quantisation
        return bool(plan and plan.in_training and f"{name}.weight" in plan.unit_of)

    def _share_of(self, count: int) -> range:
        each, rank = count // self.grid.tensor.size(), self.grid.tensor.rank()
        return range(rank * each, (rank + 1) * each)

    def _note_rows(self, tensor: Tensor, rows: Mapping[str, range]) -> None:
        first = 0
        for name, own in rows.items():
            self._note(name, tensor, own, first)
            first += len(own)

    def _note(self, name: str, tensor: Tensor, rows: range, first_row: int = 0) -> None:
        """These rows of the weight lie in the tensor, from its `first_row` on."""
        width, each = width_of(tensor), tensor[0].numel()
        box = Box(name, range(rows.start * each // width, rows.stop * each // width), range(width))
        self.parts.append(Part(box, tensor, first_row * each))


class Product(nn.Module):
    """One of Megatron Core's linear modules, whose input and result each hold some ranks' rows in turn."""

    def __init__(self, linear: Any, in_fp8: bool, input_ranks: int, result_ranks: int) -> None:
        super().__init__()
        self.linear, self._in_fp8 = linear, in_fp8
        self._input_ranks, self._result_ranks = input_ranks, result_ranks

    def forward(self, x: Tensor) -> Tensor:
        if not self._in_fp8:
            return self._multiply(x.contiguous())
        rows = len(x) // self._input_ranks
        padded = F.pad(x.unflatten(0, (self._input_ranks, rows)), (0, 0, 0, -rows % _FP8_ROWS))
        with get_fp8_context(self.linear.config):
            result = self._multiply(padded.flatten(0, 1))
        return result.view(self._result_ranks, -1, result.shape[1])[:, :rows].flatten(0, 1)

    def _multiply(self, x: Tensor) -> Tensor:
        result: Tensor = self.linear(x)[0]
        return result
