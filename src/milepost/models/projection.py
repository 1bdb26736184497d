"""Dense layers, and where Hugging Face's weights lie in their parameters."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise

from torch import Tensor, nn

from milepost.kernels import Kernels, linear
from milepost.models.lora.layers import LowRank, Site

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
        self.outputs, self._multiply = outputs, partial(linear, product=kernels.product)
        self.weight = new(sum(outputs.values()), inputs)
        self.bias = new(sum(outputs.values())) if bias else None
        self.low_rank: LowRank | None = None

    def forward(self, x: Tensor) -> Tensor:
        result = self._multiply(x, self.weight)
        if self.bias is not None:
            result = result + self.bias
        return self.low_rank(x, result, self._multiply) if self.low_rank else result

    def sites(self, layer: str) -> Iterator[Site]:
        outputs = {layer + name: rows for name, rows in self.outputs.items()}
        yield Site(self, "low_rank", self.weight, self.weight.shape[1], outputs)

    def named_parts(self) -> dict[str, Part]:
        edges = list(pairwise(accumulate(self.outputs.values(), initial=0)))
        return {
            f"{name}.{kind}": (stacked, start, end)
            for kind, stacked in self.named_parameters(recurse=False)
            for name, (start, end) in zip(self.outputs, edges, strict=True)
        }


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

    def named_parts(self) -> dict[str, Part]:
        return self.gate_up.named_parts() | self.down.named_parts()
