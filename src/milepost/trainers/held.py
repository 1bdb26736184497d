"""What a trainer's state takes on one rank. It is known before any weights load."""

from typing import NamedTuple, Self

import torch

from milepost.config import TrainConfig
from milepost.hardware import DTYPES
from milepost.models import Architecture
from milepost.trainers.streaming.buckets import BUCKET_ELEMENTS
from milepost.trainers.streaming.footprint import Footprint, footprint, is_streamed, stores_masters
from milepost.trainers.streaming.stores import STAGING_BUFFERS

_FP32 = torch.float32.itemsize


class Held(NamedTuple):
    """Counts of parameters, from which its methods give bytes."""

    trained: int
    """Each has a weight and a gradient sum here."""
    frozen: int
    optimised: int
    """Of the trained, those whose master weights and moments are this rank's."""
    dtype: torch.dtype
    """What the model computes in."""
    is_cast: bool
    """Whether the trained weights are casts. If not, they are the masters themselves."""

    @classmethod
    def evenly(cls, shape: Architecture, config: TrainConfig, dtype: torch.dtype, sharded: bool) -> Self:
        """On one device, or under FSDP, which casts only as it gathers."""
        frozen, shards = frozen_parameters(shape, config), config.ranks // config.replicas
        trained = (shape.parameters + shape.adapter_parameters - frozen) // shards
        return cls(trained, frozen // shards, trained, dtype, not sharded and dtype != torch.float32)

    @property
    def weight_bytes(self) -> int:
        return self._trained_bytes + self.frozen * self.dtype.itemsize

    @property
    def gradient_bytes(self) -> int:
        return self.trained * _FP32

    def optimizer_bytes(self, config: TrainConfig) -> int:
        """What is resident. `streamed` counts the rest."""
        return self.optimised * (self._master_bytes(config) + 2 * _FP32 * (not is_streamed(config)))

    def streamed(self, config: TrainConfig) -> Footprint:
        return footprint(self.optimised, config, self.is_cast)

    def paused(self, config: TrainConfig, has_reference: bool) -> Footprint:
        """The most that a pause takes."""
        if config.paused_state == "device":
            return Footprint()
        moments = 2 * DTYPES[config.optimizer_moments].itemsize * (config.optimizer_state == "device")
        size = self._trained_bytes + self.optimised * (self._master_bytes(config) + moments)
        size += has_reference * self.trained * self.dtype.itemsize
        if config.paused_state == "host":
            return Footprint(host=size)
        return Footprint(host=STAGING_BUFFERS * BUCKET_ELEMENTS, disk=size)

    @property
    def _trained_bytes(self) -> int:
        return self.trained * (self.dtype.itemsize if self.is_cast else _FP32)

    def _master_bytes(self, config: TrainConfig) -> int:
        return _FP32 * (self.is_cast and not stores_masters(config, self.is_cast))


def frozen_parameters(shape: Architecture, config: TrainConfig) -> int:
    if shape.adapter:
        return shape.parameters
    return shape.expert_parameters if config.freeze_experts else 0


def frozen_dtype(shape: Architecture, config: TrainConfig, dtype: torch.dtype) -> torch.dtype | None:
    """What is frozen has no master weights."""
    return dtype if frozen_parameters(shape, config) else None
