"""Operations on whole rows of logits. An id that may not be drawn has a logit of minus infinity."""

import torch
from torch import Tensor

_LOWEST = torch.finfo(torch.float32).min


def normalize(logits: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    scaled = logits * scales[:, None]
    # `logsumexp` would divide a lone row among threads. `log_softmax` never does.
    logprobs = scaled.log_softmax(-1).clamp_(min=_LOWEST)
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
    logprobs.masked_fill_(probabilities == 0, 0)
    grads = logprobs.add_(entropies[:, None]).mul_(-entropy_grads[:, None]).sub_(logprob_grads[:, None])
    grads.mul_(probabilities).scatter_add_(1, tokens[:, None], logprob_grads[:, None])
    return grads.mul_(scales[:, None]).to(logits.dtype)
