"""FSDP2 as a `Backend`."""

import torch

from milepost.config import Config, TrainConfig
from milepost.errors import InputError
from milepost.models import Architecture, Pretrained
from milepost.models.architecture import DecoderArchitecture
from milepost.trainers.backend import Load, Partition, RankSettings
from milepost.trainers.held import Held
from milepost.trainers.memory import pass_cost
from milepost.trainers.sequence import check_heads


class Fsdp:
    runs_decoder, needs_gpus = True, False

    def check(self, shape: Architecture, config: Config) -> None:
        train = config.train
        for key in ("tensor_ranks", "pipeline_ranks"):
            if getattr(train, key) > 1:
                raise InputError(f'train.{key} needs train.backend = "megatron". Set that, or remove it.')
        if not train.transformer_engine:
            raise InputError('train.transformer_engine has no effect with train.backend = "fsdp". Remove it.')
        for key in ("sequence_ranks", "expert_ranks"):
            if getattr(train, key) > 1 and not isinstance(shape, DecoderArchitecture):
                raise InputError(
                    f"train.{key} needs Milepost's own decoder, and model.path runs on transformers' "
                    "modules. Remove it: train.ranks alone shards any model."
                )
        check_heads(shape, train.sequence_ranks)
        if shape.mixture and (experts := shape.mixture.experts) % train.expert_ranks:
            raise InputError(
                f"train.expert_ranks is {train.expert_ranks}. "
                f"Set it to a divisor of the model's {experts} experts."
            )

    def shape_of(self, shape: Architecture) -> Architecture:
        return shape

    def loads(
        self,
        shape: Architecture,
        config: TrainConfig,
        dtype: torch.dtype,
        device: torch.device,
        sharded: bool,
    ) -> list[Load]:
        held = Held.evenly(shape, config, dtype, sharded)
        return [Load(held, pass_cost(shape, config, dtype, device, sharded))]

    def partition(
        self, settings: RankSettings, pretrained: Pretrained, shape: Architecture, device: torch.device
    ) -> Partition:
        from milepost.trainers.fsdp.partition import FsdpPartition

        return FsdpPartition(settings, pretrained, shape, device)
