"""A rank of a language model's trainer."""

import dataclasses

from milepost import hardware
from milepost.models import Pretrained
from milepost.models.lora.targets import adapted
from milepost.models.quantisation.selection import quantised
from milepost.runtime.messages import remote
from milepost.trainers.backend import Partition, Pass, RankSettings
from milepost.trainers.backends import backend_of
from milepost.trainers.memory import Budget
from milepost.trainers.protocol import Loss
from milepost.trainers.rank_state import RankState
from milepost.trainers.scoring import Scored
from milepost.weights.checksum import fp32_checksums
from milepost.weights.shards import Spec


def serve_rank(listener_fd: int, _: str) -> None:
    Rank().serve(listener_fd)


class Rank(RankState[Partition]):
    @remote
    def load(self, settings: RankSettings) -> tuple[list[Spec], dict[str, int]]:
        """Returns the weights' specs, and checksums of this rank's share of the starting ones."""
        self._settings, pretrained = settings, Pretrained.of(settings.model)
        shape = dataclasses.replace(pretrained.architecture, context_tokens=settings.context_tokens)
        shape = adapted(pretrained, shape, settings.lora, settings.seed)
        shape = quantised(pretrained, shape, settings.model, settings.rollout_precision)
        shape = dataclasses.replace(shape, is_critic=settings.is_critic)
        own = backend_of(settings.train).partition(settings, pretrained, shape, self._device)
        untrained = {} if shape.adapter or shape.is_critic else pretrained.untrained
        specs = self._hold(own, settings.train, settings.keeps_weights, untrained, shape.packing)
        ranks = settings.train.ranks
        others = {name for number, name in enumerate(own.starting_names) if number % ranks != self._rank}
        return specs, fp32_checksums(pretrained.weights(others), self._device)

    @remote
    def describe(self) -> str | None:
        return self._own.description

    @remote
    def plan_budget(self) -> Budget:
        cost = self._own.prepare_passes()
        free = hardware.free_bytes(self._device) // self._neighbours - self._settings.reserved_bytes
        return cost.budget(self._settings.train, free)

    @remote
    def forward(self, passes: list[Pass], reference: bool, top_k: int) -> Scored:
        return self._own.forward(passes, reference, top_k)

    @remote
    def forward_backward(self, passes: list[Pass], loss: Loss, has_gradient: bool) -> Scored:
        self._drop_copies()  # Its memory is the micro-batches'.
        return self._own.forward_backward(passes, loss, has_gradient)
