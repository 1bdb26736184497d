"""Who updates and who sends each element of a stage. For either job, exactly one rank does.

Megatron Core's distributed optimizer lays the weights and the fp32 gradient sums out in buffers, and gives
each rank a range of them. A weight that a tensor group or both ends of the pipeline hold is updated on one
rank and then sent to the others, so that their copies cannot drift apart, and its gradient counts once.
"""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from torch import Tensor

from milepost.trainers.megatron.grid import Grid
from milepost.trainers.megatron.maker import is_copied, is_expert
from milepost.trainers.megatron.parts import Part
from milepost.trainers.megatron.stage import Stage


class Ownership:
    def __init__(self, stage: Stage, grid: Grid) -> None:
        self._stage, self._grid = stage, grid
        settings = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self.model = DistributedDataParallel(grid.config, settings, stage)
        tensors = list({id(part.tensor): part.tensor for part in stage.parts}.values())
        self._copied = [tensor for tensor in tensors if is_copied(tensor)]
        self._keepers = {id(tensor): n % grid.tensor.size() for n, tensor in enumerate(self._copied)}

    def updated(self) -> list[Part]:
        """Those whose master weights and moments are this rank's."""
        ranges = dict(self._own_ranges())
        trained = (part for part in self._kept() if part.tensor.requires_grad)
        return [own for part in trained for own in part.within(ranges[id(part.tensor)])]

    def sent(self) -> list[Part]:
        """Whole parts, which the ranks that hold the same take in turn."""
        numbers = {id(part): number for number, part in enumerate(self._stage.parts)}

        def is_ours(part: Part) -> bool:
            group = self._grid.expert_copies if is_expert(part.tensor) else self._grid.copies
            return numbers[id(part)] % group.size() == group.rank()

        return list(filter(is_ours, self._kept()))

    def sum_gradients(self) -> None:
        """Once for each update. Afterwards, those of `updated` are the whole batch's."""
        finalize_model_grads([self.model])

    def share_weights(self) -> None:
        """After `updated` have changed. It also clears the gradient sums."""
        self.model.zero_grad_buffer()
        if self._stage.parts[0].tensor.is_cuda and dist.get_backend() != "nccl":
            for bucket, group in self._buckets():  # On a GPU, gloo crashes in Megatron Core's joined gathers.
                own = bucket.param_data.chunk(group.size())[group.rank()]
                dist.all_gather_into_tensor(bucket.param_data, own.clone(), group)
        else:
            self.model.start_param_sync(force_sync=True)
        for tensor in self._copied if self._grid.tensor.size() > 1 else ():
            if tensor.requires_grad:
                dist.broadcast(tensor.detach(), group=self._grid.tensor, group_src=self._keepers[id(tensor)])
        if self._grid.ends and self._stage.shape.tied_embeddings:
            table = self._stage.shared_embedding_or_output_weight()
            assert table is not None
            dist.broadcast(table.detach(), group=self._grid.ends, group_src=0)

    def _kept(self) -> Iterator[Part]:
        """All but those of which another rank of the tensor group or the pipeline has the original."""
        rank = self._grid.tensor.rank()
        for part in self._stage.parts:
            if part.tensor is not self._stage.borrowed and self._keepers.get(id(part.tensor), rank) == rank:
                yield part

    def _own_ranges(self) -> Iterator[tuple[int, range]]:
        """By a parameter's identity, counted from its first element."""
        for bucket, group in self._buckets():
            own = bucket.grad_data.chunk(group.size())[group.rank()]
            for parameter in bucket.params_list:
                first = own.storage_offset() - gradient_of(parameter).storage_offset()
                yield id(parameter), range(first, first + len(own))

    def _buckets(self) -> Iterator[tuple[Any, dist.ProcessGroup]]:
        """Each with the ranks that divide it evenly between them."""
        for buffer in (*self.model.buffers, *self.model.expert_parallel_buffers):
            yield from ((bucket, buffer.data_parallel_group) for bucket in buffer.buckets)


def gradient_of(parameter: Tensor) -> Tensor:
    total: Tensor = vars(parameter)["main_grad"]
    return total
