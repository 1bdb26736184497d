"""One rank's shards of a network and of its optimizer."""

import warnings
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from milepost.config import TrainConfig
from milepost.models.network import Network
from milepost.trainers.fsdp.mesh import Mesh, make_mesh
from milepost.trainers.fsdp.model import ShardedModel
from milepost.trainers.placement import make_optimizer
from milepost.trainers.protocol import Update
from milepost.trainers.snapshots import MEANS, MODEL, SQUARES, TrainerState
from milepost.weights.shards import GatheredWeights

N = TypeVar("N", bound=Network)
R = TypeVar("R", bound=nn.Module)


class FsdpState(Generic[N, R]):
    """A `PartitionState`. A subclass adds the passes."""

    def __init__(
        self,
        load: Callable[[Mesh, torch.dtype], ShardedModel[N, R]],
        config: TrainConfig,
        steps: int,
        device: torch.device,
        keep_reference: bool,
        keeps_weights: bool,
    ) -> None:
        """`load` gives the network with its starting weights, and stores the trained ones in that dtype."""
        # Nothing changes a layer's result in place.
        warnings.filterwarnings("ignore", ".*returned a view tensor")
        self._device, self._mesh = device, make_mesh(config)
        if self._mesh.replicas is not None:  # NCCL takes its buffers at first use, before any budget.
            dist.all_reduce(torch.zeros(1, device=device), group=self._mesh.replicas)
        self._model = load(self._mesh, torch.float32)
        self._adjust_masters()
        self.lendable = self._model.shards * (not keeps_weights)
        self._reference = self._model if self._model.whole.adapter else None
        if keep_reference and not self._reference:
            self._reference = load(self._mesh, self._model.whole.dtype)
            self.lendable += self._reference.shards
        self.optimizer = make_optimizer(self._model.shards, config, steps, self._mesh.shards)
        self._model.sum_gradients_into(self.optimizer.gradients)
        self.weights = self._model.weights(as_stored=False)

    def step(self, denominator: float) -> Update:
        # Once an update and in place, where FSDP's own way does it once a pass or holds a second sum.
        if (replicas := self._mesh.replicas) is not None:
            sums = [dist.all_reduce(g, group=replicas, async_op=True) for g in self.optimizer.gradients]
            for work in sums:
                work.wait()
        return self.optimizer.step(denominator)

    def prepare_shards(self) -> None:
        """They are rows as they lie."""

    def drop_shards(self) -> None:
        """Nothing was made."""

    def state(self) -> Mapping[str, GatheredWeights]:
        return {
            MODEL: self._model.weights(as_stored=True),
            MEANS: self._model.named(self.optimizer.means),
            SQUARES: self._model.named(self.optimizer.squares),
        }

    def restore(self, state: TrainerState, updates: int) -> None:
        for tensors, column in zip(state, self.optimizer.columns, strict=True):
            self._model.named(column).load(tensors.items())
        self.optimizer.resume(updates)

    def _adjust_masters(self) -> None:
        """Before the optimizer takes them."""
