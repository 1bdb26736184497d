"""Dense layers, and where Hugging Face's weights lie in their parameters."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise

from torch import Tensor, nn

from milepost.kernels import Kernels, linear
from milepost.models.lora.layers import LowRank, Site
from milepost.models.quantisation.layers import Packed, Quantised, quantise
from milepost.models.quantisation.plan import Quantisation, Stack

New = Callable[..., nn.Parameter]
"""From a shape to a parameter with no values yet."""
Part = tuple[Tensor, int, int]
"""A tensor, and a range of its rows."""


def all_of(tensor: Tensor) -> Part:
    return tensor, 0, len(tensor)


class Projection(nn.Module):
    """Hugging Face's projections of one input, stacked so that they are one product."""

    def __init__(self, inputs: int, outputs: dict[str, int], bias: bool, kernels: Kernels, new: New) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        self._kernels, self._multiply = kernels, partial(linear, product=kernels.product)
        self.weight = new(sum(outputs.values()), inputs)
        self.bias = new(sum(outputs.values())) if bias else None
        self.low_rank: LowRank | None = None
        self.quantised: Quantised = None

    def forward(self, x: Tensor) -> Tensor:
        weight, multiply = self.weight, self._multiply
        result: Tensor = self.quantised(x, weight) if self.quantised else multiply(x, weight)
        if self.bias is not None:
            result = result + self.bias
        return self.low_rank(x, result, multiply) if self.low_rank else result

    def sites(self, layer: str) -> Iterator[Site]:
        outputs = {layer + name: rows for name, rows in self.outputs.items()}
        yield Site(self, "low_rank", self.weight, self.inputs, outputs)

    def stacks(self, layer: str) -> list[Stack]:
        modules = tuple(layer + name for name in self.outputs)
        return [Stack((modules,), tuple(self.outputs.values()), self.inputs)]

    def quantise(self, plan: Quantisation, packs: bool, layer: str) -> None:
        self.weight, self.quantised = quantise(self.weight, self.stacks(layer)[0], plan, packs, self._kernels)

    def named_parts(self, layer: str) -> dict[str, Part]:
        edges = list(pairwise(accumulate(self.outputs.values(), initial=0)))
        parts: dict[str, Part] = {}
        for kind, stacked in self.named_parameters(recurse=False):
            if kind == "weight" and isinstance(self.quantised, Packed):
                parts |= self.quantised.named_parts(stacked)
            else:
                matrices = zip(self.outputs, edges, strict=True)
                parts |= {f"{layer}{name}.{kind}": (stacked, *rows) for name, rows in matrices}
        return parts


class Mlp(nn.Module):
    def __init__(self, name: str, hidden: int, size: int, bias: bool, kernels: Kernels, new: New) -> None:
        super().__init__()
        self.swiglu = kernels.swiglu
        gate_up = {f"{name}.gate_proj": size, f"{name}.up_proj": size}
        self.gate_up = Projection(hidden, gate_up, bias, kernels, new)
        self.down = Projection(size, {f"{name}.down_proj": hidden}, bias, kernels, new)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down(self.swiglu(self.gate_up(x)))
        return result

    def named_parts(self, layer: str) -> dict[str, Part]:
        return self.gate_up.named_parts(layer) | self.down.named_parts(layer)
