"""What a trainer's state takes, and how many tokens one forward and backward pass can hold beside it."""

from typing import NamedTuple

import torch

from milepost.config import TrainConfig
from milepost.hardware import DTYPES
from milepost.models import Architecture, Decoder, Model
from milepost.models.head import chunk_bytes
from milepost.trainers.snapshots import Position
from milepost.trainers.streaming.buckets import BUCKET_ELEMENTS
from milepost.trainers.streaming.footprint import Footprint, footprint, is_streamed, stores_masters
from milepost.trainers.streaming.stores import STAGING_BUFFERS

_USABLE_SHARE = 0.8
"""Allocators waste the rest."""
_AMPLE_TOKENS = {"cuda": 16384, "cpu": 2048}
"""Larger micro-batches take more memory for next to no speed."""
_MOST_STRETCH = 16
"""Times the ample size. Where memory has room for that, how much more it has then decides nothing."""
_GENERAL_SHRINKAGE = 4
"""Under a mask, attention costs the square of all rows, whichever of them see each other."""
_SCANT_TOKENS = 2048
"""Smaller ones lose more to fixed costs and repeated prompts than recomputation takes."""
_GATHERED_BYTES = 10
_EXPERT_IMBALANCE = 2
"""A rank has room for its experts to be this much more popular than the average."""
_RESUMED_SLACK = 1.1
"""Free memory differs a little from one start to the next, and a budget leaves more than this to spare."""


class Budget(NamedTuple):
    tokens: int
    """In a micro-batch."""
    tokens_without_recomputation: int
    tokens_with_logits: int = 0
    """So many also leave room to keep their logits for the backward pass."""
    stretched_tokens: int = 0
    """The most that fit at all, for a micro-batch that would else repeat a long prefix."""

    def resuming(self, saved: Position | None, config: TrainConfig) -> "Budget":
        """A resumed run keeps its micro-batch sizes where it can, so that it sums in the same order."""
        if not saved or config.tokens_per_microbatch:
            return self

        def kept(before: int, now: int) -> int:
            return before if 0 < before <= _RESUMED_SLACK * now else now

        return self._replace(
            tokens=kept(saved.microbatch_tokens, self.tokens),
            stretched_tokens=kept(saved.stretched_tokens, self.stretched_tokens),
        )

    def recomputes(self, tokens: int, config: TrainConfig) -> bool:
        if config.recompute_activations is not None:
            return config.recompute_activations
        return tokens > self.tokens_without_recomputation


def state_bytes(
    shape: Architecture,
    dtype: torch.dtype,
    sharded: bool,
    frozen_parameters: int = 0,
    config: TrainConfig | None = None,
) -> int:
    """Master weights, gradient sums and two moments, and the model where it has storage of its own.

    What `config` has streamed is left out, for `streamed_bytes` to count.
    """
    is_cast = _is_cast(dtype, sharded)
    each = 16 + dtype.itemsize * is_cast
    if config and is_streamed(config):
        each -= 8 + 4 * stores_masters(config, is_cast)
    trained = shape.parameters + shape.adapter_parameters - frozen_parameters
    return trained * each + frozen_parameters * dtype.itemsize


def streamed_bytes(shape: Architecture, dtype: torch.dtype, sharded: bool, config: TrainConfig) -> Footprint:
    """Of one rank."""
    return footprint(_trained_by_a_rank(shape, config), config, _is_cast(dtype, sharded))


def paused_bytes(
    shape: Architecture, dtype: torch.dtype, sharded: bool, config: TrainConfig, has_reference: bool
) -> Footprint:
    """The most that one rank's pause takes."""
    if config.paused_state == "device":
        return Footprint()
    is_cast = _is_cast(dtype, sharded)
    masters = 0 if stores_masters(config, is_cast) else 4
    moments = 2 * DTYPES[config.optimizer_moments].itemsize if config.optimizer_state == "device" else 0
    each = masters + moments + dtype.itemsize * (is_cast + has_reference)
    if config.paused_state == "host":
        return Footprint(host=each * _trained_by_a_rank(shape, config))
    return Footprint(host=STAGING_BUFFERS * BUCKET_ELEMENTS, disk=each * _trained_by_a_rank(shape, config))


def _trained_by_a_rank(shape: Architecture, config: TrainConfig) -> int:
    trained = shape.parameters + shape.adapter_parameters - frozen_parameters(shape, config)
    return trained // (config.ranks // config.replicas)


def _is_cast(dtype: torch.dtype, sharded: bool) -> bool:
    """Whether the model has parameters beside the masters. FSDP casts only as it gathers."""
    return not sharded and dtype != torch.float32


def frozen_parameters(shape: Architecture, config: TrainConfig) -> int:
    if shape.adapter:
        return shape.parameters
    return shape.expert_parameters if config.freeze_experts else 0


def frozen_dtype(shape: Architecture, config: TrainConfig, dtype: torch.dtype) -> torch.dtype | None:
    """What is frozen has no master weights."""
    return dtype if frozen_parameters(shape, config) else None


def pass_bytes(
    shape: Architecture, device: torch.device, sharded: bool = False, expert_ranks: int = 1
) -> int:
    """What a pass takes however few its tokens: a few chunks of logits, and a head's or experts' gradient.

    FSDP also holds the embeddings and two layers whole, with their gradients and the buffers that sum those.
    """
    table = shape.vocab_size * shape.hidden_size
    tables = table * (1 if shape.tied_embeddings else 2)
    experts = shape.expert_parameters // len(shape.mixture.layers) // expert_ranks if shape.mixture else 0
    gathered = tables + 2 * (experts + (shape.parameters - shape.expert_parameters - tables) // shape.layers)
    rounding = shape.quantisation.working_bytes(torch.float32) if shape.quantisation else 0
    whole = _GATHERED_BYTES * gathered if sharded else 4 * experts
    return 3 * chunk_bytes(device) + 8 * table + whole + rounding


def plan_budget(model: Model, config: TrainConfig, free_bytes: int, sharded: bool = False) -> Budget:
    shape = model.architecture
    # What a layer saves: two sums and their norms, qkv before and after RoPE, attention, and the MLP's.
    values = 4 * shape.hidden_size + 2 * shape.qkv_size + shape.query_heads * shape.head_dim
    values += _mlp_values(shape, config)
    if config.sequence_ranks > 1:  # Attention's inputs and result, once more as they were traded.
        values += shape.qkv_size + shape.query_heads * shape.head_dim
    # The plain kernels work in fp32, and save their intermediates too.
    layer_bytes = values * (model.dtype.itemsize if model.device.type == "cuda" else 12)
    ample = _AMPLE_TOKENS[model.device.type]
    if not isinstance(model, Decoder):
        # transformers' modules save as much, and unfused attention a score for each pair of rows.
        ample //= _GENERAL_SHRINKAGE
        layer_bytes = 12 * values + 2 * model.dtype.itemsize * shape.query_heads * ample
    input_bytes = 2 * shape.hidden_size * model.dtype.itemsize
    usable = max(
        0, int((free_bytes - pass_bytes(shape, model.device, sharded, config.expert_ranks)) * _USABLE_SHARE)
    )

    if not isinstance(model, Decoder):
        usable //= 2  # An engine on this device takes its cache only as it needs it.

    plain = usable // ((shape.layers + 2) * layer_bytes)
    recomputed = usable // (shape.layers * input_bytes + 3 * layer_bytes)
    recompute = config.recompute_activations
    if recompute is None:
        recompute = plain < min(_SCANT_TOKENS, ample)
    fitting = recomputed if recompute else plain
    tokens = config.tokens_per_microbatch or max(1, min(fitting, ample))
    logit_bytes = shape.vocab_size * model.dtype.itemsize
    with_logits = usable // ((shape.layers + 2) * layer_bytes + logit_bytes)
    most = plain if config.recompute_activations is False else max(plain, recomputed)
    return Budget(
        tokens, plain, with_logits, config.tokens_per_microbatch or min(most, _MOST_STRETCH * ample)
    )


def _mlp_values(shape: Architecture, config: TrainConfig) -> int:
    """Gate, up and their product; and for each of a token's experts, its input and result as well."""
    if not (mixture := shape.mixture):
        return 3 * shape.mlp_size
    routed = mixture.chosen * (3 * mixture.expert_size + 2 * shape.hidden_size)
    if config.expert_ranks > 1:
        routed *= _EXPERT_IMBALANCE
    sparse = routed + 3 * mixture.shared_size + 4 * mixture.experts
    return max(sparse, 3 * shape.mlp_size if len(mixture.layers) < shape.layers else 0)
