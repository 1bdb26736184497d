"""When Transformer Engine computes, and what it needs in order to round as the engines do."""

import os
from importlib.util import find_spec

import torch

from milepost.accelerators import gpu_of
from milepost.config import TrainConfig
from milepost.errors import InputError
from milepost.kernels.formats import FP8
from milepost.models.architecture import DecoderArchitecture

_OR_ROLLOUT = "or set rollout.precision in its place."


def is_used(config: TrainConfig, device: torch.device) -> bool:
    return config.transformer_engine and device.type == "cuda" and find_spec("transformer_engine") is not None


def check_fp8_blocks(shape: DecoderArchitecture, config: TrainConfig) -> None:
    """Engines have blocks within each matrix, and Transformer Engine within a rank's fused share of them."""
    has_mlp = len(shape.mixture.layers if shape.mixture else ()) < shape.layers
    widths = [shape.key_heads * shape.head_dim, shape.query_heads * shape.head_dim, shape.mlp_size * has_mlp]
    if odd := [width for width in widths if width % (FP8.BLOCK * config.tensor_ranks)]:
        raise InputError(
            f'model.precision is "fp8", for which Megatron Core needs whole blocks of {FP8.BLOCK} on each of '
            f"train.tensor_ranks, and a matrix has {odd[0]} rows. Lower that if you can, {_OR_ROLLOUT}"
        )


def prepare_fp8(config: TrainConfig, device: torch.device) -> None:
    """Before it is imported. Its scales would else be powers of two, which the engines' are not."""
    gpu = gpu_of(device)
    # Blackwell's products take no other scales.
    if not (is_used(config, device) and gpu.has_hopper_instructions and not gpu.has_block_scaled_products):
        raise InputError(
            'model.precision is "fp8", for which Megatron Core needs Hopper GPUs and Transformer Engine. '
            f"Install that and leave train.transformer_engine on, {_OR_ROLLOUT}"
        )
    os.environ["NVTE_FP8_BLOCK_SCALING_FP32_SCALES"] = "1"
