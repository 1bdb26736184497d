"""A diffusion model's trainer on one device."""

from collections.abc import Sequence

import torch

from milepost.diffusion.blueprint import Blueprint
from milepost.diffusion.model import FlowModel
from milepost.diffusion.trainer.average import Average
from milepost.diffusion.trainer.passes import Passes
from milepost.diffusion.trainer.protocol import Outcome, TrainerSettings, Work
from milepost.models.network import NamedWeights
from milepost.trainers import SavedState
from milepost.trainers.columns import ColumnWeights
from milepost.trainers.device_state import DeviceState
from milepost.trainers.snapshots import MASTERS, MODEL
from milepost.weights.shards import WholeWeights


class DeviceFlowTrainer(DeviceState[FlowModel]):
    def __init__(self, blueprint: Blueprint, settings: TrainerSettings, device: torch.device) -> None:
        masters = blueprint.build(device, torch.float32)
        model = masters if blueprint.dtype == torch.float32 else masters.copy(blueprint.dtype)
        self.published = model.copy() if settings.is_averaged else model
        train = settings.train
        super().__init__(
            masters, model, train, settings.steps, settings.keeps_reference, settings.keeps_weights
        )
        self._passes = Passes(blueprint, model, self._reference, bool(train.recompute_activations))
        self._average = Average(self.optimizer) if settings.is_averaged else None

    def run(self, works: Sequence[Work], has_gradient: bool = True) -> Outcome:
        self._pause.check_awake()
        return self._passes.run(works, has_gradient)

    def follow(self, decay: float) -> None:
        if self._average:
            self._average.follow(decay)
            self._publish(self._average)

    def weights(self) -> NamedWeights:
        return self.published.published_weights().items()

    def restore(self, saved: SavedState) -> None:
        super().restore(saved)
        if self._average:
            self._named(self._average).load(saved.read_model().items())
            self._publish(self._average)

    def _whole_state(self) -> dict[str, WholeWeights]:
        parts = super()._whole_state()
        if not self._average:
            return parts
        return parts | {MODEL: self._named(self._average, self.weights()), MASTERS: self._state()[0]}

    def _named(self, average: Average, others: NamedWeights = ()) -> ColumnWeights:
        return ColumnWeights(average.column, self.model.named_views(average.column.tensors), others)

    def _publish(self, average: Average) -> None:
        torch._foreach_copy_([own.detach() for own in self.published.trained()], list(average.column.tensors))
