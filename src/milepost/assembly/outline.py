"""All that a run's sizes follow from. It holds no data and no weights, so `milepost plan` can make one."""

from dataclasses import dataclass
from functools import cached_property

from milepost.assembly.layout import Layout, Site
from milepost.config import Config, TrainConfig
from milepost.models import Architecture
from milepost.trainers.backend import Load
from milepost.trainers.backends import backend_of
from milepost.trainers.held import frozen_parameters


@dataclass(frozen=True)
class Outline:
    config: Config
    layout: Layout
    shape: Architecture
    """With the run's longest episode as its context."""
    prompt_tokens: int
    """The most that a group's episodes are known to share."""
    held_out_episodes: int
    """In the largest set."""
    tower_parameters: int = 0

    @property
    def train(self) -> TrainConfig:
        return self.config.resolved_train

    @property
    def trainers(self) -> int:
        """The policy's, and any critic's."""
        return 1 + self.config.algorithm.has_critic

    @property
    def has_reference(self) -> bool:
        """As a copy. An adapter's is the model without it."""
        return self.config.algorithm.kl_coef > 0 and not self.config.lora

    @cached_property
    def loads(self) -> list[Load]:
        """Of a rank of each pipeline stage."""
        train, layout = self.train, self.layout
        sharded = not layout.trainer_is_here
        return backend_of(train).loads(self.shape, train, layout.dtype, layout.device, sharded)

    @property
    def group_episodes(self) -> int:
        return 1 if self.config.is_supervised else self.config.rollout.samples_per_prompt

    @property
    def step_episodes(self) -> int:
        return self.config.rollout.prompts_per_step * self.group_episodes

    @property
    def running_episodes(self) -> int:
        """The most that are under way at once in training."""
        return (self.config.schedule.max_staleness + 1) * self.step_episodes * self.config.rolls_out

    def episodes_at(self, site: Site) -> int:
        """The most that its engines are asked for at once."""
        if site is self.layout.evaluation:
            return self.held_out_episodes
        evaluates_here = self.config.rolls_out and not self.layout.evaluation
        return max(self.running_episodes, self.held_out_episodes * evaluates_here)

    @property
    def weight_bytes(self) -> int:
        return (self.shape.parameters + self.shape.adapter_parameters) * self.layout.dtype.itemsize

    @property
    def update_bytes(self) -> int:
        """Of one version, as an engine takes it."""
        shape, size = self.shape, self.layout.dtype.itemsize
        if packing := shape.packing:
            return (shape.parameters - packing.parameters) * size + packing.nbytes
        return (shape.adapter_parameters or shape.parameters) * size

    @property
    def engine_bytes(self) -> int:
        """Of an engine's own weights. An embedded one shares the frozen ones, unless it packs."""
        shape, dtype = self.shape, self.layout.dtype
        shares = all(site.embedded for site in self.layout.sites) and not shape.quantisation
        shared = frozen_parameters(shape, self.train) if shares else 0
        replicas = self.config.sglang.parallelism.data
        return replicas * (shape.engine_bytes(dtype) + (self.tower_parameters - shared) * dtype.itemsize)
