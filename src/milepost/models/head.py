"""From hidden states to log-probabilities, the same way for sampling and training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from milepost.hardware import upload
from milepost.kernels import Kernels, add_product, fast_product
from milepost.models.general.model import GeneralModel
from milepost.models.model import Model
from milepost.trace import Ints

NO_ID = -1
_RANKED_LOGIT_BYTES = 8
"""Ranking takes an int64 for each logit, and the gradient of further ids an fp32 copy."""
_AUTOGRAD_LOGIT_BYTES = 12
"""Autograd keeps several fp32 copies, where the decoder's head works in place."""
_LOG_OF_ZERO = -1000.0
"""Its `exp` is 0 too, but unlike minus infinity it can be multiplied by that."""


class Wanted(NamedTuple):
    """Further ids to score at each token's position."""

    ids: Tensor | None = None
    """`[tokens, count]`. `NO_ID` fills up a row, and has no probability."""
    top_k: int = 0

    @property
    def width(self) -> int:
        return self.top_k + (0 if self.ids is None else self.ids.shape[1])

    def of(self, rows: slice | Tensor) -> "Wanted":
        return self if self.ids is None else self._replace(ids=self.ids[rows])

    def on(self, device: torch.device) -> "Wanted":
        return self if self.ids is None else self._replace(ids=upload(self.ids.numpy(), device))


NOTHING_MORE = Wanted()


class TokenScores(NamedTuple):
    """In fp32, one entry per token."""

    logprobs: Tensor
    entropies: Tensor
    ids: Tensor | None = None
    """`[tokens, width]`, if any were wanted: the likeliest in descending order, and then those given."""
    id_logprobs: Tensor | None = None

    @classmethod
    def joined(cls, parts: Sequence["TokenScores"]) -> "TokenScores":
        """The last decides whether there are ids, so that an empty one may come first."""
        columns = zip(*parts, strict=True)
        return cls._make(
            None if column[-1] is None else torch.cat([part for part in column if part is not None])
            for column in columns
        )

    def each(self, change: Callable[[Tensor], Tensor]) -> "TokenScores":
        return TokenScores._make(None if column is None else change(column) for column in self)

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


def likeliest_ids(logits: Tensor, count: int) -> Tensor:
    """Ranked by integers that are all distinct, since `topk` breaks ties differently by batch size."""
    bits = logits.detach().float().view(torch.int32)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return (
        (ordered.long() << 32).sub_(torch.arange(logits.shape[1], device=logits.device)).topk(count).indices
    )


def chunk_bytes(device: torch.device) -> int:
    """The most logits that the trainer computes at one time."""
    if device.type == "cpu":
        return 2**25
    if not torch.cuda.is_available():  # A cluster's driver plans for GPUs that it does not have.
        return 2**30
    return int(min(2**30, torch.cuda.get_device_properties(device).total_memory // 64))


def score_tokens(
    model: Model,
    hidden: Tensor,
    tokens: Tensor,
    distributions: Distributions,
    wanted: Wanted = NOTHING_MORE,
    keeps_logits: bool = False,
) -> TokenScores:
    """Differentiable scores of `tokens`, holding one chunk of logits at a time in both passes.

    With room for it, the decoder `keeps_logits` for the backward pass, which else computes the same again.
    """
    if model.value_head is not None:
        return values_of(hidden, model.value_head)
    if isinstance(model, GeneralModel):
        # Even without a token, all ranks need a gradient for the head.
        chunks = _chunks(
            max(1, len(tokens)), model.architecture.vocab_size * _AUTOGRAD_LOGIT_BYTES, model.device
        )
        score = partial(checkpoint, _score_chunk, model, use_reentrant=False)
        parts = [
            score(hidden[chunk], tokens[chunk], distributions[chunk], wanted.of(chunk)) for chunk in chunks
        ]
        return TokenScores.joined(parts)
    head = cast(Tensor, model.head)
    return score_with_head(head, model.kernels, hidden, tokens, distributions, wanted, keeps_logits)


def values_of(hidden: Tensor, value_head: Tensor) -> TokenScores:
    values = hidden.float() @ value_head[0].float()
    return TokenScores(values, torch.zeros_like(values))


def score_with_head(
    head: Tensor,
    kernels: Kernels,
    hidden: Tensor,
    tokens: Tensor,
    distributions: Distributions,
    wanted: Wanted,
    keeps_logits: bool = False,
) -> TokenScores:
    """`score_tokens`, where the logits are a plain product with `[vocabulary, hidden]` weights."""
    logit_bytes = _RANKED_LOGIT_BYTES if wanted.width else head.itemsize
    chunks = _chunks(len(tokens), len(head) * logit_bytes, head.device)
    keeps_logits &= torch.is_grad_enabled()
    columns = _ChunkedHead.apply(hidden, head, tokens, distributions, wanted, chunks, kernels, keeps_logits)
    return TokenScores(*columns[: 4 if wanted.width else 2])


def _chunks(tokens: int, bytes_per_token: int, device: torch.device) -> list[slice]:
    rows = 1 << (max(1, chunk_bytes(device) // bytes_per_token).bit_length() - 1)
    return [slice(start, start + rows) for start in range(0, tokens, rows)]


def _score_chunk(
    model: Model, hidden: Tensor, tokens: Tensor, distributions: Distributions, wanted: Wanted
) -> TokenScores:
    logits = model.logits(hidden).float() * distributions.scales[:, None]
    if any(ids is not None for ids in distributions.kept):
        logits = logits + distributions.restrict(torch.zeros_like(logits))
    logprobs = logits.log_softmax(-1)
    entropies = -(logprobs.exp() * logprobs.clamp(min=_LOG_OF_ZERO)).sum(-1)
    scores = TokenScores(logprobs.gather(1, tokens[:, None])[:, 0], entropies)
    if not wanted.width:
        return scores
    ids = _ids_for(wanted, logits)
    return scores._replace(ids=ids, id_logprobs=_for_real_ids(ids, logprobs.gather(1, ids.clamp(min=0))))


def _ids_for(wanted: Wanted, logits: Tensor) -> Tensor:
    likeliest = [likeliest_ids(logits, wanted.top_k)] if wanted.top_k else []
    return torch.cat(likeliest if wanted.ids is None else [*likeliest, wanted.ids], dim=1)


def _for_real_ids(ids: Tensor, logprobs: Tensor) -> Tensor:
    return logprobs.clamp(min=_LOG_OF_ZERO).masked_fill(ids == NO_ID, _LOG_OF_ZERO)


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        tokens: Tensor,
        distributions: Distributions,
        wanted: Wanted,
        chunks: list[slice],
        kernels: Kernels,
        keeps_logits: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        ctx.logits = {}
        ids, id_logprobs = (
            each.new_empty(len(tokens), wanted.width) for each in (tokens, distributions.scales)
        )
        logprobs, entropies, normalizers = (torch.empty_like(distributions.scales) for _ in range(3))
        for chunk in chunks:
            part = distributions[chunk]
            logits = part.restrict(kernels.product(hidden[chunk], weight))
            normalizers[chunk], entropies[chunk] = kernels.normalize(logits, part.scales)
            logprobs[chunk] = logprobs_of(tokens[chunk], logits, part.scales, normalizers[chunk])
            if keeps_logits:
                ctx.logits[chunk.start] = logits
            if wanted.width:
                ids[chunk] = own = _ids_for(wanted.of(chunk), logits)
                scaled = logits.gather(1, own.clamp(min=0)).float() * part.scales[:, None]
                id_logprobs[chunk] = _for_real_ids(own, scaled - normalizers[chunk, None])
        ctx.save_for_backward(hidden, weight, tokens, normalizers, entropies, ids)
        ctx.distributions, ctx.chunks, ctx.kernels = distributions, chunks, kernels
        return logprobs, entropies, ids, id_logprobs

    @staticmethod
    def backward(
        ctx: Any, logprob_grads: Tensor, entropy_grads: Tensor, _: None, id_grads: Tensor
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, tokens, normalizers, entropies, ids = ctx.saved_tensors
        if has_ids := bool(ids.shape[1]):
            # The kernel takes their gradients as the token's, which is right but for where each one's 1 goes.
            id_grads = id_grads.masked_fill(ids == NO_ID, 0)
            logprob_grads = logprob_grads + id_grads.sum(1)
        hidden_grad, is_trained = torch.empty_like(hidden), ctx.needs_input_grad[1]
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if is_trained else None
        for chunk in ctx.chunks:
            part = ctx.distributions[chunk]
            if (logits := ctx.logits.pop(chunk.start, None)) is None:  # Popped, since it is overwritten.
                logits = part.restrict(ctx.kernels.product(hidden[chunk], weight))
            per_token = (normalizers, entropies, tokens, logprob_grads, entropy_grads)
            grads = ctx.kernels.logit_gradient(
                logits.float() if has_ids else logits, part.scales, *(column[chunk] for column in per_token)
            )
            if has_ids:
                moved = id_grads[chunk] * part.scales[:, None]
                grads.scatter_add_(1, tokens[chunk, None], -moved.sum(1, keepdim=True))
                grads = grads.scatter_add_(1, ids[chunk].clamp(min=0), moved).to(logits.dtype)
            hidden_grad[chunk] = fast_product(grads, weight.T)
            if weight_grad is not None:
                add_product(weight_grad, grads.T, hidden[chunk])
        return hidden_grad, None if weight_grad is None else weight_grad.to(weight.dtype), *[None] * 6
