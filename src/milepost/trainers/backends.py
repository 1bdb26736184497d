"""From `train.backend` to its code. Neither imports its library before a rank needs it."""

from milepost.config import TrainConfig
from milepost.trainers.backend import Backend
from milepost.trainers.fsdp.backend import Fsdp
from milepost.trainers.megatron.backend import Megatron

_BACKENDS: dict[str, Backend] = {"fsdp": Fsdp(), "megatron": Megatron()}


def backend_of(config: TrainConfig) -> Backend:
    return _BACKENDS[config.backend]


def fits_one_process(config: TrainConfig) -> bool:
    """Whether the trainer can do without a process of its own."""
    return config.ranks == 1 and backend_of(config).runs_decoder
