"""Operations on whole rows of logits. An id that may not be drawn has a logit of minus infinity."""

import torch
from torch import Tensor

_LOG_OF_ZERO = -1000.0
"""Its `exp` is 0 too, but unlike minus infinity it can be multiplied by that."""


def normalize(logits: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    scaled = logits * scales[:, None]
    # `logsumexp` would divide a lone row among threads. `log_softmax` never does.
    logprobs = scaled.log_softmax(-1).clamp_(min=_LOG_OF_ZERO)
    normalizers = scaled.amax(-1) - logprobs.amax(-1)
    return normalizers, -torch.exp(logprobs, out=scaled).mul_(logprobs).sum(-1)


def draw(logits: Tensor, scales: Tensor, normalizers: Tensor, uniforms: Tensor) -> Tensor:
    probabilities = (logits * scales[:, None]).sub_(normalizers[:, None]).exp_()
    cdf = probabilities.cumsum(-1, dtype=torch.float64)
    ids = torch.searchsorted(cdf, uniforms[:, None] * cdf[:, -1:], right=True)
    return ids[:, 0].clamp_(max=logits.shape[1] - 1)


def logit_gradient(
    logits: Tensor,
    scales: Tensor,
    normalizers: Tensor,
    entropies: Tensor,
    tokens: Tensor,
    logprob_grads: Tensor,
    entropy_grads: Tensor,
) -> Tensor:
    logprobs = logits.float().mul_(scales[:, None]).sub_(normalizers[:, None])
    probabilities = logprobs.exp()
    of_logprobs, of_entropies = (logprob_grads * scales)[:, None], (entropy_grads * scales)[:, None]
    grads = logprobs.clamp_(min=_LOG_OF_ZERO).add_(entropies[:, None]).mul_(-of_entropies).sub_(of_logprobs)
    return grads.mul_(probabilities).scatter_add_(1, tokens[:, None], of_logprobs).to(logits.dtype)
