"""Draws one token per sequence, or scores given ones. Nothing here lets one row affect another."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from milepost.config import MAX_KEPT_TOKENS
from milepost.engines.native.sequence import Draw, Scoring, Sequence
from milepost.engines.protocol import Sampling
from milepost.errors import RunError
from milepost.hardware import upload, wait_for_stream
from milepost.models import Distributions, Model, Wanted, likeliest_ids, logprobs_of, score_tokens
from milepost.trace import Floats, Ints

_WHOLE_MASS = 2**40


class Drawing:
    """Tokens that a GPU may not have drawn yet. The next pass can use them before the host reads them."""

    def __init__(self, tokens: Tensor, logprobs: Tensor, kept: list[Ints | None]) -> None:
        self.tokens, self._kept = tokens, kept
        self._on_host = tokens.to("cpu", non_blocking=True), logprobs.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def read(self) -> Iterator[Draw]:
        if self._copied:
            self._copied.synchronize()
        tokens, logprobs = (tensor.numpy() for tensor in self._on_host)
        _check_finite(logprobs)
        among_kept, among_all = logprobs.tolist()
        return zip(tokens.tolist(), among_kept, among_all, self._kept, strict=True)


def draw_tokens(model: Model, hidden: Tensor, sequences: list[Sequence]) -> Drawing:
    kernels, device = model.kernels, model.device
    samplings = [sequence.request.sampling for sequence in sequences]
    kept: list[Ints | None] = [None] * len(sequences)
    scales = Distributions.of([sampling.temperature or 1.0 for sampling in samplings], kept, device).scales
    seeds = np.array([sequence.request.seed for sequence in sequences], dtype=np.uint64)
    positions = np.array([len(sequence.tokens) for sequence in sequences], dtype=np.uint64)
    fractions = upload(uniforms(seeds, positions), device)

    logits = model.logits(hidden)
    normalizers = unrestricted = kernels.normalize(logits, scales)[0]
    if rows := [row for row, s in enumerate(samplings) if s.top_k or s.top_p < 1 or not s.temperature]:
        wait_for_stream(device)
        likeliest = _likeliest(
            logits[rows], scales[rows], normalizers[rows], [samplings[row] for row in rows]
        )
        for row, ids in zip(rows, likeliest, strict=True):
            kept[row] = ids
        normalizers, _ = kernels.normalize(Distributions(scales, kept).restrict(logits), scales)

    tokens = kernels.draw(logits, scales, normalizers, fractions)
    logprobs = logprobs_of(tokens, logits, scales, torch.stack([normalizers, unrestricted]))
    return Drawing(tokens, logprobs, kept)


def fill_scores(model: Model, hidden: Tensor, parts: list[tuple[Scoring, slice]]) -> None:
    """Waits for the pass. It is a prefill, beside which the host's share of the time is small."""
    # Those in a row that want equally many ids, as those of one caller do, share the head's product.
    for _, alike in groupby(parts, lambda part: (part[0].wanted.top_k, part[0].wanted.width)):
        hidden = hidden[_fill_alike(model, hidden, list(alike)) :]


def _fill_alike(model: Model, hidden: Tensor, parts: list[tuple[Scoring, slice]]) -> int:
    """Returns how many rows they took."""
    targets = np.concatenate([scoring.targets[positions] for scoring, positions in parts], dtype=np.int64)
    distributions = Distributions.of([1.0] * len(targets), [None] * len(targets), model.device)
    rows = [slice(own.start - scoring.reusable, own.stop - scoring.reusable) for scoring, own in parts]
    given = [ids[own] for (s, _), own in zip(parts, rows, strict=True) if (ids := s.wanted.ids) is not None]
    wanted = Wanted(torch.cat(given) if given else None, parts[0][0].wanted.top_k)
    scores = score_tokens(
        model, hidden[: len(targets)], upload(targets, model.device), distributions, wanted.on(model.device)
    )
    wait_for_stream(model.device)
    scores, done = scores.each(Tensor.cpu), 0
    _check_finite(scores.logprobs.numpy())
    for (scoring, positions), own in zip(parts, rows, strict=True):
        taken = slice(done, done := done + own.stop - own.start)
        scoring.scores[positions] = scores.logprobs[taken]
        if scores.ids is not None and scores.id_logprobs is not None:
            scoring.ids[own], scoring.id_logprobs[own] = scores.ids[taken], scores.id_logprobs[taken]
    return done


def _check_finite(logprobs: Floats) -> None:
    if not np.isfinite(logprobs).all():
        raise RunError(
            "The model's logits are not finite. Its weights are damaged, or training has diverged."
        )


def uniforms(seeds: NDArray[np.uint64], positions: NDArray[np.uint64]) -> NDArray[np.float64]:
    """The number in [0, 1) at each position of each seed's SplitMix64 stream (Steele et al., 2014)."""
    bits = seeds + positions * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray((bits ^ (bits >> 31)) >> 11, dtype=np.float64) / 2**53


def _likeliest(logits: Tensor, scales: Tensor, normalizers: Tensor, samplings: list[Sampling]) -> list[Ints]:
    """The ids that top-k, and then top-p, keep."""
    limits = np.array([(s.top_k or MAX_KEPT_TOKENS) if s.temperature else 1 for s in samplings])
    ids = likeliest_ids(logits, min(int(limits.max()), logits.shape[1]))
    probabilities = (logits.gather(1, ids) * scales[:, None] - normalizers[:, None]).exp()
    # In integers, a running sum is the same in any order.
    masses = (probabilities * _WHOLE_MASS).long().cpu().numpy()
    running = masses.cumsum(1)

    limits = limits.clip(max=ids.shape[1])
    top_p = np.array([sampling.top_p for sampling in samplings])
    totals = np.where(
        [bool(s.top_k) for s in samplings], running[np.arange(len(limits)), limits - 1], _WHOLE_MASS
    )
    nucleus = np.where(top_p < 1, (running - masses < (top_p * totals)[:, None]).sum(1), limits)
    counts = nucleus.clip(1, limits)
    return [row[:count].astype(np.int32) for row, count in zip(ids.cpu().numpy(), counts, strict=True)]
