"""A model under FSDP2: each parameter's rows are dealt to the ranks, and gathered a layer at a time."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from milepost.models import NamedWeights
from milepost.models.network import Network
from milepost.trainers.columns import Column
from milepost.trainers.experts import DealtExperts
from milepost.trainers.fsdp.mesh import Mesh
from milepost.trainers.fsdp.weights import Holding, ShardedWeights
from milepost.weights.shards import Spec

N = TypeVar("N", bound=Network)
R = TypeVar("R", bound=nn.Module)


class ShardedModel(Generic[N, R]):
    def __init__(
        self, model: N, root: R, mesh: Mesh, stored_as: torch.dtype, idle_pass: Callable[[], object] | None
    ) -> None:
        """Takes a model without storage, and the module that each pass calls, which is or holds the model.

        Trained shards are cast to the model's dtypes as they are gathered.
        """
        self.whole, self.root, self._group, units = model, root, mesh.shards, model.units()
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
            parameter.data = parameter.data.to(torch.promote_types(stored_as, parameter.dtype))

        for mixture in mixtures:  # By themselves, since their ranks and their dtype may be their own.
            experts = mixture.get_submodule("experts")
            if mesh.experts:
                mixture.experts = DealtExperts(experts, mesh.experts)
            self._shard(experts, mesh.expert_shards, model.dtype)
        for module, dtype in units:
            self._shard(module, mesh.shards, dtype)
        self._shard(root, mesh.shards, model.dtype)
        constants = {name: buffer for name, buffer in model.named_buffers() if not buffer.is_meta}
        root.to_empty(device=model.device)
        for name, values in constants.items():  # Such as RoPE's frequencies, which no file holds.
            model.get_buffer(name).copy_(values)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()  # Some modules refuse what is not a number.
            (idle_pass or self._gather_each)()  # FSDP may move its shards until they are first gathered.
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
        cast(FSDPModule, self.root).reshard()

    def load(self, weights: NamedWeights) -> None:
        """All of them, an adapter's and its base's alike."""
        self._named(dict(enumerate(self._holdings)), as_stored=True).load(weights)

    def weights(self, *, as_stored: bool, trained: Sequence[Tensor] = ()) -> ShardedWeights:
        """Those that make a version. Unless as they are stored, they are as the model computes with them.

        `trained` takes the place of `shards`.
        """
        holdings = {rows.tensor: self._holdings[rows.tensor] for rows in self.whole.published_rows.values()}
        return self._named(holdings | (self._holding(trained) if trained else {}), as_stored)

    def named(self, column: Column) -> ShardedWeights:
        """For any column that is sharded as `shards` are."""
        return self._named(self._holding(column.tensors), as_stored=True, column=column)

    def _holding(self, shards: Sequence[Tensor]) -> dict[int, Holding]:
        return {n: self._holdings[n]._replace(own=own) for n, own in zip(self._trained, shards, strict=True)}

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

    def _gather_each(self) -> None:
        for module in self.root.modules():
            if isinstance(module, FSDPModule):
                module.unshard()
                module.reshard()

    def _shard(self, module: nn.Module, group: dist.ProcessGroup, dtype: torch.dtype) -> None:
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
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
