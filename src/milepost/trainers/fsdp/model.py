"""A model under FSDP2: each parameter's rows are dealt to the ranks, and gathered a layer at a time."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from milepost.models import Model, NamedWeights
from milepost.trainers.columns import Column
from milepost.trainers.experts import DealtExperts
from milepost.trainers.fsdp.mesh import Mesh
from milepost.trainers.fsdp.weights import Holding, ShardedWeights
from milepost.trainers.packing import IDLE
from milepost.trainers.scoring import Scorer
from milepost.weights.shards import Spec


class ShardedModel:
    def __init__(self, model: Model, mesh: Mesh, stored_as: torch.dtype) -> None:
        """Takes a model without storage. Trained shards are cast to its dtype as they are gathered."""
        self.whole, self._group = model, mesh.shards
        self._shapes = {name: weight.to("meta") for name, weight in model.named_weights().items()}
        mixtures = model.mixtures()
        dealt = {
            parameter for mixture in mixtures for parameter in mixture.get_submodule("experts").parameters()
        }
        ranks, expert_ranks = mesh.shards.size(), mesh.experts.size() if mesh.experts else 1
        rows = [
            _rows_by_rank(len(tensor), ranks, expert_ranks if tensor in dealt else 1)
            if isinstance(tensor, nn.Parameter)
            else [range(len(tensor))] * ranks
            for tensor in model.tensors()
        ]
        for parameter in model.trained():
            parameter.data = parameter.data.to(stored_as)

        self.scorer = Scorer(model, mesh.split)
        for mixture in mixtures:  # By themselves, since their ranks and their dtype may be their own.
            experts = mixture.get_submodule("experts")
            if mesh.experts:
                mixture.experts = DealtExperts(experts, mesh.experts)
            self._shard(experts, mesh.expert_shards)
        for module in (*model.blocks(), self.scorer):
            self._shard(module, mesh.shards)
        constants = {name: buffer for name, buffer in model.named_buffers() if not buffer.is_meta}
        self.scorer.to_empty(device=model.device)
        for name, values in constants.items():  # Such as RoPE's frequencies, which no file holds.
            model.get_buffer(name).copy_(values)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()  # Some modules refuse what is not a number.
            self.scorer(IDLE, False)  # FSDP may move its shards until the first pass.
            self.reshard()
            tensors = model.tensors()
            self._holdings = [
                Holding(tensor.to_local() if isinstance(tensor, DTensor) else tensor, held)
                for tensor, held in zip(tensors, rows, strict=True)
            ]
        self._trained = {n: cast(DTensor, tensor) for n, tensor in enumerate(tensors) if tensor.requires_grad}
        self.shards = [self._holdings[number].own for number in self._trained]
        """Of what is trained."""

    def sum_gradients_into(self, totals: Sequence[Tensor]) -> None:
        for parameter, total in zip(self._trained.values(), totals, strict=True):
            parameter.grad = DTensor.from_local(
                total,
                parameter.device_mesh,
                parameter.placements,
                shape=parameter.shape,
                stride=parameter.stride(),
            )

    def reshard(self) -> None:
        """After a pass with no backward, FSDP keeps the embeddings gathered, and they would go stale."""
        cast(FSDPModule, self.scorer).reshard()

    def load(self, weights: NamedWeights) -> None:
        """All of them, an adapter's and its base's alike."""
        self._named(dict(enumerate(self._holdings)), as_stored=True).load(weights)

    def weights(self, *, as_stored: bool) -> ShardedWeights:
        """Those that make a version. Unless as they are stored, they are as the model computes with them."""
        numbers = {rows.tensor for rows in self.whole.published_rows.values()}
        return self._named({number: self._holdings[number] for number in numbers}, as_stored)

    def named(self, column: Column) -> ShardedWeights:
        """For any column that is sharded as `shards` are."""
        pairs = zip(self._trained, column.tensors, strict=True)
        holdings = {n: self._holdings[n]._replace(own=shard) for n, shard in pairs}
        return self._named(holdings, as_stored=True, column=column)

    def _named(
        self, holdings: dict[int, Holding], as_stored: bool, column: Column | None = None
    ) -> ShardedWeights:
        places = {name: rows for name, rows in self.whole.named_rows.items() if rows.tensor in holdings}
        specs = []
        for name, rows in places.items():
            shape = self._shapes[name]
            specs.append(Spec.of(name, shape.to(holdings[rows.tensor].own.dtype) if as_stored else shape))
        axes = {rows.tensor: rows.axes for rows in places.values()}
        holdings = {number: holding.merging(axes[number]) for number, holding in holdings.items()}
        return ShardedWeights(specs, places, holdings, self._group, self.whole.device, column)

    def _shard(self, module: nn.Module, group: dist.ProcessGroup) -> None:
        policy = MixedPrecisionPolicy(self.whole.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        devices = DeviceMesh.from_group(group, self.whole.device.type)
        sharded = fully_shard(module, mesh=devices, mp_policy=policy)
        # A loss is a sum, which the optimizer divides once.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def _rows_by_rank(rows: int, ranks: int, expert_ranks: int) -> list[range]:
    """Neighbours hold different experts, and FSDP deals out each share. The last get fewer rows, or none."""
    share = rows // expert_ranks
    each = -(-share // (ranks // expert_ranks))
    places = (divmod(rank, expert_ranks) for rank in range(ranks))
    return [range(n * share, (n + 1) * share)[part * each : (part + 1) * each] for part, n in places]
