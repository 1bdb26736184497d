"""Megatron Core as a `Backend`."""

import torch

from milepost.config import Config, TrainConfig
from milepost.errors import InputError
from milepost.models import Architecture, Pretrained
from milepost.models.architecture import DecoderArchitecture
from milepost.models.families import FAMILIES
from milepost.models.general.blueprint import LATENT_FAMILIES
from milepost.models.head import chunk_bytes
from milepost.models.latent import LatentArchitecture, read_latent
from milepost.runtime.extras import import_extra
from milepost.trainers.backend import Load, Partition, RankSettings
from milepost.trainers.held import Held
from milepost.trainers.megatron.layout import check_layout, size_of_layer, size_of_stage, stages_of
from milepost.trainers.megatron.sparse import WORKING_BYTES
from milepost.trainers.megatron.transformer_engine import check_fp8_blocks, prepare_fp8
from milepost.trainers.memory import PassCost, layers_cost

_SETTING = 'train.backend is "megatron"'


class Megatron:
    runs_decoder, needs_gpus = False, True

    def check(self, shape: Architecture, config: Config) -> None:
        if config.lora:
            raise InputError(f'{_SETTING}, which trains no adapter. Remove [lora], or use "fsdp".')
        if config.train.replicas > 1:
            raise InputError(
                f"{_SETTING}, for which train.replicas has no effect: the ranks that its other settings "
                "leave over are replicas already. Remove it."
            )
        if config.model.is_quantised and config.model.precision != "fp8":
            raise InputError(
                f'{_SETTING}, which cannot train in "{config.model.precision}". Set rollout.precision in the '
                'place of model.precision, or use "fsdp".'
            )
        if config.train.pipeline_ranks > 1 and len(set(config.train.gpus)) < len(config.train.gpus):
            raise InputError("train.pipeline_ranks needs a GPU for each rank. Name none twice in train.gpus.")
        check_layout(own := self.shape_of(shape), config.train)
        if config.model.is_quantised:
            check_fp8_blocks(own, config.train)

    def shape_of(self, shape: Architecture) -> DecoderArchitecture:
        own = shape if isinstance(shape, DecoderArchitecture) else read_latent(shape)
        if not own:
            raise InputError(
                f"{_SETTING}, which cannot compute model.path. It takes these families, with their usual "
                "activation and RoPE, and without model.trust_remote_code: "
                f'{", ".join(FAMILIES + LATENT_FAMILIES)}. Use "fsdp", which takes any.'
            )
        return own

    def loads(
        self,
        shape: Architecture,
        config: TrainConfig,
        dtype: torch.dtype,
        device: torch.device,
        sharded: bool,
    ) -> list[Load]:
        own, stages = self.shape_of(shape), range(config.pipeline_ranks)
        return [Load(_held(own, config, dtype, n), stage_cost(own, config, dtype, device, n)) for n in stages]

    def partition(
        self, settings: RankSettings, pretrained: Pretrained, shape: Architecture, device: torch.device
    ) -> Partition:
        if _megatrons_device() != device.type:
            raise InputError(f'{_SETTING}, which needs GPUs. On a CPU, use "fsdp".')
        if settings.model.is_quantised:
            prepare_fp8(settings.train, device)
        import_extra("megatron.core", "megatron")
        from milepost.trainers.megatron.partition import MegatronPartition

        return MegatronPartition(settings, pretrained, shape, self.shape_of(shape), device)


def stage_cost(
    shape: DecoderArchitecture, config: TrainConfig, dtype: torch.dtype, device: torch.device, stage: int
) -> PassCost:
    """A stage has a micro-batch under way for itself and for each later one."""
    layers = stages_of(shape, config.pipeline_ranks)[stage]
    held_layers = len(layers) * (config.pipeline_ranks - stage)
    cost = layers_cost(shape, config, dtype, device, held_layers)
    table = shape.vocab_size * shape.hidden_size
    fixed = 4 * max(size_of_layer(shape, layer).experts for layer in layers) // config.expert_ranks
    if layers.stop == shape.layers:  # The head is gathered, and its gradient is whole and in fp32.
        fixed += 3 * chunk_bytes(device) + (8 + dtype.itemsize * (config.tensor_ranks > 1)) * table
    elif stage == 0:
        fixed += dtype.itemsize * table // config.tensor_ranks
    if not (isinstance(shape, LatentArchitecture) and shape.indexer):
        return cost._replace(fixed=fixed)
    # A layer keeps each of its tensor group's rows' choices, and the whole sequence's latents in fp32.
    choices = 4 * min(shape.indexer.chosen, shape.context_tokens) * config.tensor_ranks
    latents = 4 * (shape.latent_rank + shape.rotated_dim) * config.tensor_ranks * config.sequence_ranks
    held_choices = choices * (held_layers * len(shape.indexer.layers) // shape.layers + 1)
    return cost._replace(
        fixed=fixed + WORKING_BYTES,
        kept=cost.kept + held_choices + held_layers * latents,
        recomputed=cost.recomputed + held_choices + 3 * latents,
    )


def _megatrons_device() -> str | None:
    """The type of that on which Megatron Core makes its tensors, whatever it is told."""
    try:
        return torch.device(torch.cuda.current_device()).type
    except (AssertionError, RuntimeError):
        return None


def _held(shape: DecoderArchitecture, config: TrainConfig, dtype: torch.dtype, stage: int) -> Held:
    split, copied, experts = size_of_stage(shape, stages_of(shape, config.pipeline_ranks)[stage])
    own_experts, trains_experts = experts // config.expert_ranks, not config.freeze_experts
    return Held(
        trained=split // config.tensor_ranks + copied + own_experts * trains_experts,
        frozen=own_experts * config.freeze_experts,
        optimised=(split + copied + experts * trains_experts) // (config.ranks // config.pipeline_ranks),
        dtype=dtype,
        is_cast=dtype != torch.float32,
    )
