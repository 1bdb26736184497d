"""The largest micro-batch that a run can meet, and what it takes of a rank."""

import math
from typing import NamedTuple

from milepost.assembly.outline import Outline
from milepost.trainers.backends import backend_of
from milepost.trainers.memory import Budget, PassCost
from milepost.trainers.packing import most_tokens
from milepost.trainers.sequence import rows_per_rank


class LargestPass(NamedTuple):
    rows: int
    """Of one rank."""
    recomputes: bool
    nbytes: int
    room_bytes: int
    """With what the allocator wastes."""


def largest_pass(outline: Outline, cost: PassCost, budget: Budget) -> LargestPass:
    """A shorter one may take more, by keeping the activations or logits that a longer one does not."""
    train, rows = outline.train, _most_rows(outline, budget)
    recomputes = budget.recomputes(rows, train)
    most_kept = 0 if train.recompute_activations else budget.tokens_without_recomputation
    kept = most_kept if recomputes else rows
    with_logits = min(kept, budget.tokens_with_logits) * outline.layout.trainer_is_here
    most = max(recomputes * rows * cost.recomputed, kept * cost.kept, with_logits * (cost.kept + cost.logits))
    peak = max(cost.peak(recomputes * rows, True), cost.peak(kept), cost.peak(with_logits, keeps_logits=True))
    return LargestPass(rows, recomputes, peak, cost.fixed + int(most / cost.usable_share))


def _most_rows(outline: Outline, budget: Budget) -> int:
    train, longest = outline.train, outline.shape.context_tokens
    shares = train.share_prefixes and backend_of(train).shape_of(outline.shape).packs_trees
    prompt, split = outline.prompt_tokens * shares, train.tensor_ranks * train.sequence_ranks
    group = prompt + outline.group_episodes * (longest - prompt)
    lanes = train.ranks // train.pipeline_ranks // split
    groups = math.ceil(outline.config.rollout.prompts_per_step / train.updates_per_step / lanes)
    full = min(split * budget.tokens, groups * group)
    stretched = min(most_tokens(split * budget.tokens, split * budget.stretched_tokens, prompt), group)
    return rows_per_rank(max(full, stretched, longest), split)
