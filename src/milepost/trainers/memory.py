"""What a forward and backward pass takes, and so how many tokens one can hold."""

from typing import NamedTuple

import torch

from milepost.config import TrainConfig
from milepost.models import Architecture, Model
from milepost.models.architecture import DecoderArchitecture
from milepost.models.head import chunk_bytes
from milepost.trainers.snapshots import Position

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


class PassCost(NamedTuple):
    """In bytes of one rank's device."""

    fixed: int
    """However few its tokens."""
    kept: int
    """For each token, without recomputation."""
    recomputed: int
    logits: int
    """For each token whose logits are kept for the backward pass."""
    ample_tokens: int
    usable_share: float = _USABLE_SHARE
    """Of the free memory."""
    in_head: int = 0
    """Of `fixed`, what is free again once the backward pass has left the head."""
    in_backward: int = 0
    """Of each token's, what is taken only after that."""

    def peak(self, tokens: int, recomputes: bool = False, keeps_logits: bool = False) -> int:
        """A budget leaves room for those two at once, but a pass holds only the larger."""
        logits = tokens * self.logits * keeps_logits
        both = self.fixed + logits + tokens * (self.recomputed if recomputes else self.kept)
        return both - min(self.in_head + logits, tokens * self.in_backward)

    def budget(self, config: TrainConfig, free_bytes: int) -> Budget:
        usable = max(0, int((free_bytes - self.fixed) * self.usable_share))
        plain, recomputed, ample = usable // self.kept, usable // self.recomputed, self.ample_tokens
        recompute = config.recompute_activations
        if recompute is None:
            recompute = plain < min(_SCANT_TOKENS, ample)
        tokens = config.tokens_per_microbatch or max(1, min(recomputed if recompute else plain, ample))
        most = plain if config.recompute_activations is False else max(plain, recomputed)
        stretched = config.tokens_per_microbatch or min(most, _MOST_STRETCH * ample)
        return Budget(tokens, plain, usable // (self.kept + self.logits), stretched)


def plan_budget(model: Model, config: TrainConfig, free_bytes: int) -> Budget:
    return pass_cost(model.architecture, config, model.dtype, model.device).budget(config, free_bytes)


def pass_cost(
    shape: Architecture, config: TrainConfig, dtype: torch.dtype, device: torch.device, sharded: bool = False
) -> PassCost:
    """Of a rank that runs every layer."""
    cost = layers_cost(shape, config, dtype, device, shape.layers)
    fixed = pass_bytes(shape, device, sharded, config.expert_ranks)
    return cost._replace(fixed=fixed, in_head=_head_bytes(shape, device))


def layers_cost(
    shape: Architecture, config: TrainConfig, dtype: torch.dtype, device: torch.device, layers: int
) -> PassCost:
    """With the activations of so many layers held at once, and nothing fixed."""
    # What a layer saves: two sums and their norms, qkv before and after RoPE, attention, and the MLP's.
    values = 4 * shape.hidden_size + 2 * shape.qkv_size + shape.query_heads * shape.head_dim
    values += _mlp_values(shape, config)
    if config.sequence_ranks > 1:  # Attention's inputs and result, once more as they were traded.
        values += shape.qkv_size + shape.query_heads * shape.head_dim
    # The plain kernels work in fp32, and save their intermediates too.
    layer = values * (dtype.itemsize if device.type == "cuda" else 12)
    ample, share = _AMPLE_TOKENS[device.type], _USABLE_SHARE
    if not isinstance(shape, DecoderArchitecture):
        # transformers' modules save as much, and unfused attention a score for each pair of rows.
        ample //= _GENERAL_SHRINKAGE
        layer = 12 * values + 2 * dtype.itemsize * shape.query_heads * ample
        share /= 2  # An engine on this device takes its cache only as it needs it.
    recomputed = layers * 2 * shape.hidden_size * dtype.itemsize + 3 * layer
    logits = shape.vocab_size * dtype.itemsize
    return PassCost(0, (layers + 2) * layer, recomputed, logits, ample, share, in_backward=2 * layer)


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
    return _head_bytes(shape, device) + whole + rounding


def _head_bytes(shape: Architecture, device: torch.device) -> int:
    return 3 * chunk_bytes(device) + 8 * shape.vocab_size * shape.hidden_size


def _mlp_values(shape: Architecture, config: TrainConfig) -> int:
    """Gate, up and their product; and for each of a token's experts, its input and result as well."""
    if not (mixture := shape.mixture):
        return 3 * shape.mlp_size
    routed = mixture.chosen * (3 * mixture.expert_size + 2 * shape.hidden_size)
    if config.expert_ranks > 1:
        routed *= _EXPERT_IMBALANCE
    sparse = routed + 3 * mixture.shared_size + 4 * mixture.experts
    return max(sparse, 3 * shape.mlp_size if len(mixture.layers) < shape.layers else 0)
