"""What differs between FSDP2 and Megatron Core. No code outside `trainers` asks which of them it has."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from milepost.config import Config, LoraConfig, ModelConfig, TrainConfig
from milepost.models import Architecture, Pretrained
from milepost.trainers.held import Held
from milepost.trainers.memory import PassCost
from milepost.trainers.optimizer import Optimizer
from milepost.trainers.packing import MicroBatch
from milepost.trainers.protocol import Loss, Update
from milepost.trainers.scoring import Scored
from milepost.trainers.snapshots import TrainerState
from milepost.weights.shards import GatheredWeights, RankWeights


class RankSettings(NamedTuple):
    model: ModelConfig
    train: TrainConfig
    steps: int
    context_tokens: int
    dtype: torch.dtype
    keep_reference: bool
    reserved_bytes: int
    """They will still look free when micro-batches are sized, but are a transport's."""
    lora: LoraConfig | None = None
    seed: int = 0
    is_critic: bool = False
    rollout_precision: str | None = None
    keeps_weights: bool = False
    """In its sleep, since an engine may ask for them then."""


class Pass(NamedTuple):
    batch: MicroBatch
    inputs: dict[str, Tensor]
    recompute: bool


class Load(NamedTuple):
    """Of each rank of one pipeline stage."""

    held: Held
    cost: PassCost


class PartitionState(Protocol):
    """One rank's part of a network and its optimizer. All ranks make each call at once."""

    @property
    def optimizer(self) -> Optimizer: ...

    @property
    def weights(self) -> RankWeights:
        """Those that make a version, as the model computes with them."""

    @property
    def lendable(self) -> list[Tensor]:
        """What may leave the device in a pause, besides the optimizer's moments and gradient sums."""

    def step(self, denominator: float) -> Update: ...

    def prepare_shards(self) -> None:
        """Before `weights.shards`, which must not wait for another rank."""

    def drop_shards(self) -> None:
        """Frees what that took. It is called before the weights change, and when the memory is needed."""

    def state(self) -> Mapping[str, GatheredWeights]:
        """By their places in a snapshot: the master weights with what is frozen, and the two moments."""

    def restore(self, state: TrainerState, updates: int) -> None: ...


class Partition(PartitionState, Protocol):
    """Of a language model."""

    @property
    def description(self) -> str | None:
        """What a user should know of how it computes."""

    @property
    def starting_names(self) -> Iterable[str]:
        """Of all the model's weights, in the same order on every rank."""

    def prepare_passes(self) -> PassCost:
        """Takes any memory that the first pass would keep."""

    def forward(self, passes: Sequence[Pass], reference: bool, top_k: int) -> Scored: ...

    def forward_backward(self, passes: Sequence[Pass], loss: Loss, has_gradient: bool) -> Scored: ...


class Backend(Protocol):
    @property
    def runs_decoder(self) -> bool:
        """Whether it computes with the engine's own model: to the bit, and on one rank in any process."""

    @property
    def needs_gpus(self) -> bool: ...

    def check(self, shape: Architecture, config: Config) -> None:
        """Raises InputError for what it cannot train."""

    def shape_of(self, shape: Architecture) -> Architecture:
        """As it computes the model, which decides how batches are cut."""

    def loads(
        self,
        shape: Architecture,
        config: TrainConfig,
        dtype: torch.dtype,
        device: torch.device,
        sharded: bool,
    ) -> list[Load]:
        """One for each pipeline stage. Unless `sharded`, the trainer is in the run's own process."""

    def partition(
        self, settings: RankSettings, pretrained: Pretrained, shape: Architecture, device: torch.device
    ) -> Partition:
        """On every rank, once they have joined the default process group."""
