"""A quantised product, as the trainer has it and as the engine has it. `counts` are the experts'."""

import torch
from torch import Tensor, nn

from milepost.kernels import Kernels
from milepost.kernels.formats import Format, PackedMatrices
from milepost.kernels.quantised import Recipe, packed_product, quantised_linear
from milepost.models.quantisation.plan import Quantisation, Stack


class Rounded(nn.Module):
    """Packs its owner's weight anew in each pass."""

    def __init__(self, recipe: Recipe, kernels: Kernels) -> None:
        super().__init__()
        self._recipe, self._kernels = recipe, kernels

    def forward(self, x: Tensor, weight: Tensor, counts: Tensor | None = None) -> Tensor:
        weights = weight.view(-1, sum(self._recipe.heights), weight.shape[-1])
        return quantised_linear(x, weights, counts, self._recipe, self._kernels)


class Packed(nn.Module):
    """Holds the scales of the codes that its owner has in the place of a weight."""

    def __init__(self, kind: Format, stack: Stack, scales: list[nn.Parameter], kernels: Kernels) -> None:
        super().__init__()
        self._format, self._stack, self._kernels = kind, stack, kernels
        self.scales = nn.ParameterList(scales)

    def forward(self, x: Tensor, codes: Tensor, counts: Tensor | None = None) -> Tensor:
        return packed_product(x, self.matrices(codes), counts, self._kernels)

    def matrices(self, codes: Tensor) -> PackedMatrices:
        copies, heights, inputs = self._stack
        fields = [codes.view(len(copies), sum(heights), -1)]
        fields += [scales.unflatten(0, (len(copies), -1)) for scales in self.scales]
        return PackedMatrices(self._format, fields, heights, inputs)

    def named_parts(self, codes: Tensor) -> dict[str, tuple[Tensor, int, int]]:
        tensors, fields = [codes, *self.scales], self._stack.fields(self._format)
        return {
            name: (tensors[number], start, start + shape[0]) for (name, shape, _), number, start in fields
        }


Quantised = Rounded | Packed | None


def quantise(
    weight: nn.Parameter, stack: Stack, plan: Quantisation, packs: bool, kernels: Kernels
) -> tuple[nn.Parameter, Quantised]:
    """For a weight with no values yet: what its owner is to hold in its place, and to multiply through."""
    if stack not in plan.stacks or not (packs or plan.in_training):
        return weight, None
    if not packs:
        return weight, Rounded(Recipe(plan.format, stack.heights, plan.rounds_gradients), kernels)
    last_fields = {number: (field, start) for field, number, start in stack.fields(plan.format)}
    codes, *scales = (
        nn.Parameter(torch.empty(start + rows, *rest, dtype=dtype, device=weight.device), requires_grad=False)
        for (_, (rows, *rest), dtype), start in last_fields.values()
    )
    return codes, Packed(plan.format, stack, scales, kernels)
