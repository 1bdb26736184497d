"""Routing replay for routers that Milepost has never seen.

However a router scores its experts, it takes the top k of them, and reads their shares at those places.
Answering that one call with other experts replays them, and leaves the router its gradient.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from milepost.models.architecture import Mixture


class Choosing(TorchFunctionMode):
    def __init__(self, mixture: Mixture, choose: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._mixture, self._choose = mixture, choose
        self._unmasked: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*arguments, **keywords or {})
        if function in (torch.masked_fill, Tensor.masked_fill) and arguments:
            self._unmasked[result] = arguments[0]
        if function not in (torch.topk, Tensor.topk):
            return result
        merits, preferred = arguments[0] if arguments else (keywords or {})["input"], result.indices
        if (merits.shape[-1], preferred.shape[-1]) != (self._mixture.experts, self._mixture.chosen):
            return result
        chosen = self._choose(preferred.flatten(0, -2)).view_as(preferred)
        # A replayed expert may lie in a group that this router has masked, and must still get its share.
        return torch.return_types.topk((self._unmasked.get(merits, merits).gather(-1, chosen), chosen))


def gate_of(mixture: nn.Module) -> nn.Module | None:
    """The module that scores the experts, and may choose among them too."""
    gate = getattr(mixture, "router", None) or getattr(mixture, "gate", None)
    return gate if isinstance(gate, nn.Module) else None


def router_of(mixture: nn.Module) -> nn.Module:
    """The smallest module that is sure to make the choice, since `Choosing` slows every call in it."""
    gate = gate_of(mixture)
    return mixture if gate is None or isinstance(gate, nn.Linear) else gate
