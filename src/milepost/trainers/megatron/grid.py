"""Megatron Core's process groups and settings, from ours."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig

from milepost.config import TrainConfig
from milepost.models.architecture import DecoderArchitecture
from milepost.trainers.megatron.transformer_engine import is_used
from milepost.trainers.sequence import SequenceSplit


@dataclass(frozen=True)
class Grid:
    """Neighbours form a tensor group, those groups a lane, the lanes a stage, and the stages the whole."""

    config: Any
    """Megatron Core's."""
    uses_transformer_engine: bool
    stage: int
    tensor: dist.ProcessGroup
    context: SequenceSplit
    """The ranks that have the same heads of a micro-batch."""
    rows: SequenceSplit
    """All that have some of its rows between two layers: those, and their tensor groups."""
    copies: dist.ProcessGroup
    """The ranks that hold the same weights, experts aside."""
    experts: dist.ProcessGroup
    expert_copies: dist.ProcessGroup
    ends: dist.ProcessGroup | None
    """This rank and its like at the pipeline's other end, if it is at one of two."""


def make_grid(
    shape: DecoderArchitecture, train: TrainConfig, dtype: torch.dtype, device: torch.device
) -> Grid:
    in_fp8 = bool(shape.quantisation and shape.quantisation.in_training)
    has_engine = is_used(train, device)
    sizes = {
        "tensor_model_parallel_size": train.tensor_ranks,
        "pipeline_model_parallel_size": train.pipeline_ranks,
        "context_parallel_size": train.sequence_ranks,
        "expert_model_parallel_size": train.expert_ranks,
        "expert_tensor_parallel_size": 1,
    }
    parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
    config = TransformerConfig(
        **sizes,
        num_layers=train.pipeline_ranks,  # It builds no layer here, and knows only of even stages.
        hidden_size=shape.hidden_size,
        num_attention_heads=shape.query_heads,
        num_moe_experts=shape.mixture.experts if shape.mixture else None,
        moe_ffn_hidden_size=shape.mixture.expert_size if shape.mixture else None,
        add_bias_linear=False,
        sequence_parallel=train.tensor_ranks > 1,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp8="e4m3" if in_fp8 else None,
        fp8_recipe="blockwise",
        perform_initialization=False,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # The default is refused beside variable lengths.
        calculate_per_token_loss=True,  # Or it would divide our sums by its own counts.
    )
    stage = parallel_state.get_pipeline_model_parallel_rank()
    is_at_an_end = train.pipeline_ranks > 1 and stage in (0, train.pipeline_ranks - 1)
    return Grid(
        config,
        has_engine,
        stage,
        parallel_state.get_tensor_model_parallel_group(),
        _split(parallel_state.get_context_parallel_group()),
        _split(parallel_state.get_tensor_and_context_parallel_group()),
        parallel_state.get_data_parallel_group(with_context_parallel=True),
        parallel_state.get_expert_model_parallel_group(),
        parallel_state.get_expert_data_parallel_group(),
        parallel_state.get_embedding_group() if is_at_an_end else None,
    )


def _split(group: dist.ProcessGroup) -> SequenceSplit:
    return SequenceSplit(group, group.rank(), group.size())
