"""What a learner asks of a diffusion model's trainer."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from milepost.config import TrainConfig
from milepost.diffusion.blueprint import FlowSettings
from milepost.diffusion.trace import Encoding, Move, Probe
from milepost.images import Image
from milepost.trace import Floats
from milepost.trainers import Trainable


class TrainerSettings(NamedTuple):
    flow: FlowSettings
    train: TrainConfig
    steps: int
    keeps_weights: bool = False
    """In its sleep, since an engine may ask for them then."""

    @property
    def keeps_reference(self) -> bool:
        return self.flow.algorithm.kl_coef > 0

    @property
    def is_averaged(self) -> bool:
        """Whether the published weights lag behind those that the optimizer moves."""
        return self.flow.algorithm.name == "nft" and self.flow.diffusion.nft_decay > 0


class Sampled(NamedTuple):
    """One step of a trajectory."""

    step: Move | Probe
    prompt: Encoding
    negative: Encoding | None


class Shown(NamedTuple):
    """Samples to be learnt as they are. Each one's seed decides its noise, and how much of it."""

    prompts: list[str]
    frames: list[list[Image]]
    seeds: list[int]


class Work(NamedTuple):
    """One pass."""

    subject: Sampled | Shown
    advantages: Floats
    weights: Floats
    """0 for a sample that is there only so that the pass is the engine's, and else 1."""


class Outcome(NamedTuple):
    sums: dict[str, float]
    logprobs: list[Floats]
    """For each `Move`, from the very pass that the gradient went through."""


class FlowTrainer(Trainable, Protocol):
    def run(self, works: Sequence[Work], has_gradient: bool = True) -> Outcome:
        """Adds the gradient of the summed loss to those since the last `step`."""

    def follow(self, decay: float) -> None:
        """If it is averaged, the published weights keep this share, and take the rest from the masters."""
