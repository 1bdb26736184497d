"""The client's half of `/generate`, for the scores of further ids at each position."""

from typing import Any

import numpy as np
import torch

from milepost.engines.http.translation import scores_of
from milepost.engines.http.wire import GenerateReply, ScoredIds
from milepost.models import TokenScores, Wanted
from milepost.trace import Ints


def scoring_body(tokens: Ints, first: int, wanted: Wanted, is_native: bool) -> dict[str, Any]:
    """Milepost's server takes ids for each position. SGLang takes one list for all."""
    custom: dict[str, Any] = {"image_spans": []}
    body = {
        "input_ids": tokens.tolist(),
        "sampling_params": {"max_new_tokens": 0, **({"custom_params": custom} if is_native else {})},
        "return_logprob": True,
        "logprob_start_len": first - 1,  # The entry at this position has no score.
        "top_logprobs_num": wanted.top_k,
    }
    if wanted.ids is not None and is_native:
        custom["scored_ids"] = wanted.ids.tolist()
    elif wanted.ids is not None:
        body["token_ids_logprob"] = wanted.ids.unique().tolist()
    return body


def scores_in(reply: GenerateReply, tokens: Ints, first: int, wanted: Wanted) -> TokenScores:
    """Without entropies. Raises ValueError unless the reply holds all that was asked for."""
    logprobs, meta = torch.from_numpy(scores_of(reply, tokens, first)), reply.meta_info
    entropies = torch.full_like(logprobs, torch.nan)
    if not wanted.width:
        return TokenScores(logprobs, entropies)
    rows: list[list[tuple[int, float]]] = [[] for _ in range(len(logprobs))]
    if wanted.top_k:
        for row, scores in zip(rows, _by_position(meta.input_top_logprobs, len(rows)), strict=True):
            row += scores.items()
    if wanted.ids is not None:
        given = _by_position(meta.input_token_ids_logprobs, len(rows))
        for row, scores, ids in zip(rows, given, wanted.ids.tolist(), strict=True):
            row += [(token, scores[token]) for token in ids if token in scores]
    if any(len(row) != wanted.width for row in rows):
        raise ValueError(f"it does not score the {wanted.width} ids that were asked for at every position")
    pairs = torch.from_numpy(np.array(rows, dtype=np.float64))
    return TokenScores(logprobs, entropies, pairs[..., 0].long(), pairs[..., 1].float())


def _by_position(entries: ScoredIds, positions: int) -> list[dict[int, float]]:
    if len(entries) != positions + 1:
        raise ValueError(f"it scores further ids at {len(entries)} positions, not at {positions + 1}")
    return [{token: logprob for logprob, token, _ in entry or ()} for entry in entries[1:]]
