"""From hidden states to log-probabilities, the same way for sampling and training."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from milepost.hardware import upload
from milepost.kernels import Kernels, fast_product
from milepost.models.general.model import GeneralModel
from milepost.models.model import Model
from milepost.trace import Ints

_AUTOGRAD_LOGIT_BYTES = 12
"""Autograd keeps several fp32 copies, where the decoder's head works in place."""
_LOG_OF_ZERO = -1000.0
"""Its `exp` is 0 too, but unlike minus infinity it can be multiplied by that."""


class TokenScores(NamedTuple):
    """In fp32, one entry per token."""

    logprobs: Tensor
    entropies: Tensor

    @property
    def values(self) -> Tensor:
        """What a critic gives in the place of `logprobs`: that of the context before each token."""
        return self.logprobs


@dataclass(frozen=True)
class Distributions:
    """How each row's logits become the distribution that its token is drawn from."""

    scales: Tensor
    """One over the temperature."""
    kept: Sequence[Ints | None]
    """The only ids that may be drawn, or None for all."""

    @classmethod
    def of(
        cls, temperatures: Sequence[float], kept: Sequence[Ints | None], device: torch.device
    ) -> "Distributions":
        scales = (1 / np.asarray(temperatures, dtype=np.float64)).astype(np.float32)
        return cls(upload(scales, device), kept)

    def __getitem__(self, rows: slice) -> "Distributions":
        return Distributions(self.scales[rows], self.kept[rows])

    def restrict(self, logits: Tensor) -> Tensor:
        """Sets the logits outside the kept sets to minus infinity, in place."""
        kept = {row: ids for row, ids in enumerate(self.kept) if ids is not None}
        if kept:
            rows = np.fromiter(kept, np.int64)
            places = rows.repeat([len(ids) for ids in kept.values()]) * logits.shape[1]
            index = torch.from_numpy(places + np.concatenate(list(kept.values()))).to(logits.device)
            values = logits.take(index)
            logits.index_fill_(0, torch.from_numpy(rows).to(logits.device), -torch.inf)
            logits.view(-1)[index] = values
        return logits


def logprobs_of(tokens: Tensor, logits: Tensor, scales: Tensor, normalizers: Tensor) -> Tensor:
    return logits.gather(1, tokens[:, None])[:, 0].float() * scales - normalizers


def chunk_bytes(device: torch.device) -> int:
    """The most logits that the trainer computes at one time."""
    if device.type == "cpu":
        return 2**25
    if not torch.cuda.is_available():  # A cluster's driver plans for GPUs that it does not have.
        return 2**30
    return int(min(2**30, torch.cuda.get_device_properties(device).total_memory // 64))


def score_tokens(model: Model, hidden: Tensor, tokens: Tensor, distributions: Distributions) -> TokenScores:
    """Differentiable scores of `tokens`, holding one chunk of logits at a time in both passes."""
    if model.value_head is not None:
        values = hidden.float() @ model.value_head[0].float()
        return TokenScores(values, torch.zeros_like(values))
    if isinstance(model, GeneralModel):
        # Even without a token, all ranks need a gradient for the head.
        chunks = _chunks(
            max(1, len(tokens)), model.architecture.vocab_size * _AUTOGRAD_LOGIT_BYTES, model.device
        )
        score = partial(checkpoint, _score_chunk, model, use_reentrant=False)
        parts = [score(hidden[chunk], tokens[chunk], distributions[chunk]) for chunk in chunks]
        return TokenScores(*map(torch.cat, zip(*parts, strict=True)))
    head = cast(Tensor, model.head)
    chunks = _chunks(len(tokens), len(head) * model.dtype.itemsize, model.device)
    return TokenScores(*_ChunkedHead.apply(hidden, head, tokens, distributions, chunks, model.kernels))


def _chunks(tokens: int, bytes_per_token: int, device: torch.device) -> list[slice]:
    rows = 1 << (max(1, chunk_bytes(device) // bytes_per_token).bit_length() - 1)
    return [slice(start, start + rows) for start in range(0, tokens, rows)]


def _score_chunk(model: Model, hidden: Tensor, tokens: Tensor, distributions: Distributions) -> TokenScores:
    logits = model.logits(hidden).float() * distributions.scales[:, None]
    if any(ids is not None for ids in distributions.kept):
        logits = logits + distributions.restrict(torch.zeros_like(logits))
    logprobs = logits.log_softmax(-1)
    entropies = -(logprobs.exp() * logprobs.clamp(min=_LOG_OF_ZERO)).sum(-1)
    return TokenScores(logprobs.gather(1, tokens[:, None])[:, 0], entropies)


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        tokens: Tensor,
        distributions: Distributions,
        chunks: list[slice],
        kernels: Kernels,
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropies, normalizers = (torch.empty_like(distributions.scales) for _ in range(3))
        for chunk in chunks:
            part = distributions[chunk]
            logits = part.restrict(kernels.product(hidden[chunk], weight))
            normalizers[chunk], entropies[chunk] = kernels.normalize(logits, part.scales)
            logprobs[chunk] = logprobs_of(tokens[chunk], logits, part.scales, normalizers[chunk])
        ctx.save_for_backward(hidden, weight, tokens, normalizers, entropies)
        ctx.distributions, ctx.chunks, ctx.kernels = distributions, chunks, kernels
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, logprob_grads: Tensor, entropy_grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, tokens, normalizers, entropies = ctx.saved_tensors
        hidden_grad, is_trained = torch.empty_like(hidden), ctx.needs_input_grad[1]
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if is_trained else None
        for chunk in ctx.chunks:
            part = ctx.distributions[chunk]
            logits = part.restrict(ctx.kernels.product(hidden[chunk], weight))
            per_token = (normalizers, entropies, tokens, logprob_grads, entropy_grads)
            grads = ctx.kernels.logit_gradient(logits, part.scales, *(column[chunk] for column in per_token))
            hidden_grad[chunk] = fast_product(grads, weight.T)
            if weight_grad is None:
                continue
            if grads.dtype == torch.float32:
                weight_grad.addmm_(grads.T, hidden[chunk])
            else:
                weight_grad += fast_product(grads.T, hidden[chunk].T)
        return (
            hidden_grad,
            None if weight_grad is None else weight_grad.to(weight.dtype),
            None,
            None,
            None,
            None,
        )
