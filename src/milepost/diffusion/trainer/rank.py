"""A rank of a diffusion model's trainer, under FSDP2."""

from collections.abc import Mapping
from contextlib import ExitStack

import torch

from milepost.diffusion.blueprint import Blueprint
from milepost.diffusion.determinism import computing_as
from milepost.diffusion.model import FlowModel
from milepost.diffusion.trainer.average import Average
from milepost.diffusion.trainer.passes import Passes
from milepost.diffusion.trainer.protocol import Outcome, TrainerSettings, Work
from milepost.runtime.messages import remote
from milepost.trainers import SavedState
from milepost.trainers.fsdp.mesh import Mesh
from milepost.trainers.fsdp.model import ShardedModel
from milepost.trainers.fsdp.state import FsdpState
from milepost.trainers.rank_state import RankState
from milepost.trainers.snapshots import MASTERS, MODEL
from milepost.weights.shards import GatheredWeights, Spec


def serve_rank(listener_fd: int, _: str) -> None:
    FlowRank().serve(listener_fd)


class _Partition(FsdpState[FlowModel, FlowModel]):
    def __init__(self, settings: TrainerSettings, device: torch.device) -> None:
        blueprint, train = Blueprint(settings.flow), settings.train

        def load(mesh: Mesh, stored_as: torch.dtype) -> ShardedModel[FlowModel, FlowModel]:
            hollow = FlowModel(blueprint.design, device)
            model = ShardedModel(hollow, hollow, mesh, stored_as, idle_pass=None)
            with blueprint.reading_weights():
                model.load(blueprint.starting_weights())
            return model

        super().__init__(
            load, train, settings.steps, device, settings.keeps_reference, settings.keeps_weights
        )
        reference = self._reference.whole if self._reference else None
        self.passes = Passes(blueprint, self._model.whole, reference, bool(train.recompute_activations))
        self.average = Average(self.optimizer) if settings.is_averaged else None
        if self.average:
            self.weights = self._model.weights(as_stored=False, trained=self.average.column.tensors)

    def state(self) -> Mapping[str, GatheredWeights]:
        if not self.average:
            return super().state()
        model = self._model.weights(as_stored=True, trained=self.average.column.tensors)
        return {**super().state(), MODEL: model, MASTERS: self._model.named(self.optimizer.masters)}

    def restore_average(self, saved: SavedState) -> None:
        if self.average:
            self._model.named(self.average.column).load(saved.read_model().items())


class FlowRank(RankState[_Partition]):
    @remote
    def load(self, settings: TrainerSettings) -> list[Spec]:
        self._for_life = ExitStack()
        self._for_life.enter_context(computing_as(settings.flow.model))
        return self._hold(_Partition(settings, self._device), settings.train, settings.keeps_weights)

    @remote
    def run(self, works: list[Work], has_gradient: bool) -> Outcome:
        return self._own.passes.run(works, has_gradient)

    @remote
    def follow(self, decay: float) -> None:
        if self._own.average:
            self._own.average.follow(decay)

    @remote
    def restore_average(self, saved: SavedState) -> None:
        self._own.restore_average(saved)
