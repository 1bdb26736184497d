"""A quantised product, as the trainer has it and as the engine has it.

Both give the ordinary product the same operands, which one function has unpacked, so they get the same bits.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from milepost.kernels.products import SeenAs, as_it_is
from milepost.models.quantisation.formats import Format
from milepost.models.quantisation.plan import VALUES_AT_A_TIME, Quantisation, Stack


class Multiply(Protocol):
    def __call__(self, x: Tensor, weight: Tensor, /, *, seen_as: SeenAs = as_it_is) -> Tensor: ...


class Rounded(nn.Module):
    """Rounds both operands anew in each pass. Gradients go through the rounding as if it were not there."""

    def __init__(self, kind: Format, stack: Stack) -> None:
        super().__init__()
        self._format, self._stack = kind, stack

    def forward(self, x: Tensor, weight: Tensor, multiply: Multiply) -> Tensor:
        return multiply(_tokens(x, self._format), weight, seen_as=self._round)

    def _round(self, weight: Tensor) -> Tensor:
        return _round(weight, self._format, self._stack.heights)


class Packed(nn.Module):
    """Holds the scales of the codes that its owner has in the place of a weight."""

    def __init__(self, kind: Format, stack: Stack, scales: list[nn.Parameter]) -> None:
        super().__init__()
        self._format, self._stack, self.scales = kind, stack, nn.ParameterList(scales)

    def forward(self, x: Tensor, codes: Tensor, multiply: Multiply) -> Tensor:
        stack, copies = self._stack, len(self._stack.copies)
        fields = [codes.view(copies, sum(stack.heights), -1)]
        fields += [scales.unflatten(0, (copies, -1)) for scales in self.scales]
        weight = x.new_empty(copies, sum(stack.heights), stack.inputs)
        for run in _runs(weight):
            weight[run] = self._format.unpack([field[run] for field in fields], stack.heights)
        return multiply(_tokens(x, self._format), weight.view(*codes.shape[:-1], stack.inputs))

    def named_parts(self, codes: Tensor) -> dict[str, tuple[Tensor, int, int]]:
        tensors, fields = [codes, *self.scales], self._stack.fields(self._format)
        return {
            name: (tensors[number], start, start + shape[0]) for (name, shape, _), number, start in fields
        }


Quantised = Rounded | Packed | None


def quantise(
    weight: nn.Parameter, stack: Stack, plan: Quantisation, packs: bool
) -> tuple[nn.Parameter, Quantised]:
    """For a weight with no values yet: what its owner is to hold in its place, and to multiply through."""
    if stack not in plan.stacks:
        return weight, None
    if not packs:
        return weight, Rounded(plan.format, stack) if plan.in_training else None
    last_fields = {number: (field, start) for field, number, start in stack.fields(plan.format)}
    codes, *scales = (
        nn.Parameter(torch.empty(start + rows, *rest, dtype=dtype, device=weight.device), requires_grad=False)
        for (_, (rows, *rest), dtype), start in last_fields.values()
    )
    return codes, Packed(plan.format, stack, scales)


def _tokens(x: Tensor, kind: Format) -> Tensor:
    if not kind.rounds_tokens:
        return x
    result: Tensor = _StraightThrough.apply(x, lambda x: _round(x, kind, (1,)))
    return result


def _round(values: Tensor, kind: Format, heights: tuple[int, ...]) -> Tensor:
    copies = values.reshape(-1, sum(heights), values.shape[-1])
    result = copies.new_empty(copies.shape)
    for run in _runs(copies):
        result[run] = kind.unpack(kind.pack(copies[run], heights), heights)
    return result.view(values.shape)


def _runs(copies: Tensor) -> list[slice]:
    count = max(1, VALUES_AT_A_TIME // (copies.shape[1] * copies.shape[2]))
    return [slice(start, start + count) for start in range(0, len(copies), count)]


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
        return rounding(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
