"""A mixture of experts, in the place of a layer's MLP."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from milepost.kernels import Kernels, linear
from milepost.kernels.experts import Dispatch, collect, grouped_linear, spread
from milepost.models.architecture import ROUTER_BIAS, DecoderMixture
from milepost.models.lora.layers import LowRank, Site
from milepost.models.projection import Mlp, New, Part, all_of
from milepost.models.quantisation.layers import Packed, Quantised, quantise
from milepost.models.quantisation.plan import Quantisation, Stack

Choose = Callable[[Tensor], Tensor]
"""From the `[rows, chosen]` experts that the router prefers to those that are used."""


class Experts(nn.Module):
    """Its parameters have the axes of Hugging Face's weights, so that each of those is a range of rows."""

    def __init__(self, hidden: int, shape: DecoderMixture, kernels: Kernels, new: New) -> None:
        super().__init__()
        self.hidden, self.shape, self.kernels = hidden, shape, kernels

        def stack(rows: int, columns: int) -> nn.Parameter:
            is_3d = shape.names.are_stacked
            return new(shape.experts, rows, columns) if is_3d else new(shape.experts * rows, columns)

        self.gate_up, self.down = stack(2 * shape.expert_size, hidden), stack(hidden, shape.expert_size)
        self.gate_up_low_rank: LowRank | None = None
        self.down_low_rank: LowRank | None = None
        self.gate_up_quantised: Quantised = None
        self.down_quantised: Quantised = None

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        """The first `counts[0]` rows go through the first expert, and so on."""
        size, multiply = self.shape.expert_size, partial(grouped_linear, counts=counts, kernels=self.kernels)

        def through(
            x: Tensor, weights: Tensor, rows: int, quantised: Quantised, low_rank: LowRank | None
        ) -> Tensor:
            weights = weights.view(-1, rows, weights.shape[-1])
            result: Tensor = quantised(x, weights, counts) if quantised else multiply(x, weights)
            return low_rank(x, result, multiply) if low_rank else result

        gate_up = through(x, self.gate_up, 2 * size, self.gate_up_quantised, self.gate_up_low_rank)
        return through(
            self.kernels.swiglu(gate_up), self.down, self.hidden, self.down_quantised, self.down_low_rank
        )

    def sites(self, layer: str) -> Iterator[Site]:
        """As in PEFT, an expert's gate and up count as one matrix."""
        module, size, hidden = layer + self.shape.names.module, self.shape.expert_size, self.hidden
        for name, inputs, rows in (("gate_up", hidden, 2 * size), ("down", size, hidden)):
            outputs = {f"{module}.{name}_proj": rows}
            yield Site(self, f"{name}_low_rank", getattr(self, name), inputs, outputs, self.shape.experts)

    def stacks(self, layer: str) -> list[Stack]:
        names, size, hidden = self.shape.names, self.shape.expert_size, self.hidden
        gate, up, down = (name.removesuffix(".weight") for name in (names.gate, names.up, names.down))
        if names.are_stacked:  # No matrix has a name of its own, so transformers' stand in.
            gate, up, down = (f"{names.module}.{part}_proj" for part in ("gate", "up", "down"))

        def copies(*modules: str) -> tuple[tuple[str, ...], ...]:
            return tuple(tuple(layer + name.format(n) for name in modules) for n in range(self.shape.experts))

        return [Stack(copies(gate, up), (size, size), hidden), Stack(copies(down), (hidden,), size)]

    def quantise(self, plan: Quantisation, packs: bool, layer: str) -> None:
        gate_up, down = self.stacks(layer)
        self.gate_up, self.gate_up_quantised = quantise(self.gate_up, gate_up, plan, packs, self.kernels)
        self.down, self.down_quantised = quantise(self.down, down, plan, packs, self.kernels)

    def named_parts(self, layer: str) -> dict[str, Part]:
        names, size, hidden = self.shape.names, self.shape.expert_size, self.hidden
        if names.are_stacked:
            return {layer + names.gate: all_of(self.gate_up), layer + names.down: all_of(self.down)}
        parts: dict[str, Part] = {}
        for n in range(self.shape.experts):
            parts[layer + names.gate.format(n)] = (self.gate_up, 2 * n * size, (2 * n + 1) * size)
            parts[layer + names.up.format(n)] = (self.gate_up, (2 * n + 1) * size, (2 * n + 2) * size)
            parts[layer + names.down.format(n)] = (self.down, n * hidden, (n + 1) * hidden)
        for codes, quantised in ((self.gate_up, self.gate_up_quantised), (self.down, self.down_quantised)):
            if isinstance(quantised, Packed):
                parts = {name: part for name, part in parts.items() if part[0] is not codes}
                parts |= quantised.named_parts(codes)
        return parts


class MixtureLayer(nn.Module):
    bias: Tensor | None
    """It steers the choice alone, so it has no gradient. Its differences are too small for bf16."""

    def __init__(
        self,
        hidden: int,
        shape: DecoderMixture,
        kernels: Kernels,
        new: New,
        new_expert: New,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.shape, self.kernels = shape, kernels
        self.router = new(shape.experts, hidden)
        bias = torch.zeros(shape.experts, dtype=torch.float32, device=device)
        self.register_buffer("bias", bias if shape.affinity == "sigmoid" else None)
        self.experts: nn.Module = Experts(hidden, shape, kernels, new_expert)
        size = shape.shared_size
        self.shared = Mlp("mlp.shared_experts", hidden, size, False, kernels, new) if size else None

    def forward(self, x: Tensor, choose: Choose) -> Tensor:
        """Whichever experts are used, their shares come from the router, which so gets its gradient."""
        shape, kernels = self.shape, self.kernels
        logits = linear(x, self.router, kernels.fp32_product)
        log_affinities = logits.log_softmax(-1) if shape.affinity == "softmax" else F.logsigmoid(logits)
        chosen = choose(self._preferred(logits.detach(), log_affinities.detach()))
        # Normalised by a softmax, which unlike `sum` gives a row the same bits in any batch.
        log_shares = log_affinities.gather(1, chosen)
        shares = (log_shares.log_softmax(-1) if shape.normalized else log_shares).exp() * shape.gain

        dispatch = Dispatch.of(chosen, shape.experts)
        results = self.experts(spread(x, dispatch, kernels), dispatch.counts)
        mixed = collect(results, shares, dispatch, kernels)
        return mixed if self.shared is None else mixed + self.shared(x)

    def named_parts(self, layer: str) -> dict[str, Part]:
        assert isinstance(self.experts, Experts)
        parts = {layer + self.shape.names.router: all_of(self.router), **self.experts.named_parts(layer)}
        if self.bias is not None:
            parts[layer + ROUTER_BIAS] = all_of(self.bias)
        return parts if self.shared is None else parts | self.shared.named_parts(layer)

    def _preferred(self, logits: Tensor, log_affinities: Tensor) -> Tensor:
        shape = self.shape
        merits = logits if self.bias is None else log_affinities.exp() + self.bias
        if shape.chosen_groups < shape.groups:  # A group counts for its best two experts.
            groups = merits.unflatten(1, (shape.groups, -1))
            first, second = groups.topk(2).values.unbind(-1)
            losers = _best_first(first + second)[:, shape.chosen_groups :]
            merits = groups.scatter(1, losers[:, :, None].expand(-1, -1, groups.shape[2]), -torch.inf)
        return _best_first(merits.flatten(1))[:, : shape.chosen].contiguous()


def _best_first(merits: Tensor) -> Tensor:
    """Ties go to the lower number. `topk` would break them differently by batch size."""
    return merits.argsort(dim=-1, descending=True, stable=True)
