"""Expert parallelism: each rank of a group holds some of a layer's experts, and rows travel to them.

A row's product does not depend on its neighbours, so the results are those of one device, bit for bit.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class DealtExperts(nn.Module):
    """Stands in for all of a layer's `Experts`, of which it keeps this rank's consecutive share."""

    def __init__(self, experts: nn.Module, group: dist.ProcessGroup) -> None:
        """The experts must have no storage yet."""
        super().__init__()
        for name, whole in list(experts.named_parameters()):
            own = torch.empty_like(whole.chunk(group.size())[0])
            owner, _, attribute = name.rpartition(".")
            setattr(experts.get_submodule(owner), attribute, nn.Parameter(own, whole.requires_grad))
        self.own, self._group = experts, group

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        group = self._group
        outgoing = counts.view(group.size(), -1)  # By rank, and then by its own experts.
        dist.all_to_all_single(incoming := torch.empty_like(outgoing), outgoing, group=group)
        sent, received = torch.stack([outgoing.sum(1), incoming.sum(1)]).tolist()

        # Rows arrive by sender, and the experts take them by expert.
        own_experts = torch.arange(incoming.shape[1], device=x.device).repeat(group.size())
        order = own_experts.repeat_interleave(incoming.flatten(), output_size=sum(received)).argsort(
            stable=True
        )
        arrived = _Reorder.apply(_Exchange.apply(x, sent, received, group), order)
        results = _Reorder.apply(self.own(arrived, incoming.sum(0)), order.argsort())
        returned: Tensor = _Exchange.apply(results, received, sent, group)
        return returned


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(grad, *ctx.way_back), None, None, None


class _Reorder(torch.autograd.Function):
    """Autograd does not know that no row repeats, and would add the gradients up with atomics."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.empty_like(grad).index_copy_(0, ctx.saved_tensors[0], grad), None
