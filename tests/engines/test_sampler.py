import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from milepost.engines.native.sampler import draw_tokens
from milepost.engines.native.sequence import Sequence
from milepost.kernels import select_kernels
from milepost.models import Distributions, score_tokens
from milepost.schedule.rollouts import sample_seed
from tests.support.models import request


def draw(logits, device, count=4000, **sampling):
    """Tokens, log-probabilities and kept sets drawn from these logits. The trainer's head must agree."""
    weight = torch.zeros(len(logits), 16, device=device)
    weight[:, 0] = torch.as_tensor(logits)
    model = SimpleNamespace(head=weight, device=device, dtype=torch.float32, kernels=select_kernels(device))
    model.value_head, model.logits = None, lambda hidden: model.kernels.product(hidden, weight)
    hidden = torch.ones(count, 16, device=device)
    sequences = [Sequence(request([5], sample_seed(0, "x", 0, n), **sampling)) for n in range(count)]
    tokens, logprobs, _, kept = zip(*draw_tokens(model, hidden, sequences).read(), strict=True)

    distributions = Distributions.of([sampling.get("temperature") or 1.0] * count, kept, device)
    assert score_tokens(
        model, hidden, torch.tensor(tokens, device=device), distributions
    ).logprobs.tolist() == list(logprobs)
    return np.array(tokens), np.array(logprobs), kept


@pytest.mark.parametrize(
    ("logits", "sampling", "expected"),
    [
        ([0, math.log(2)], {"temperature": 0.5}, [0.2, 0.8]),
        (np.log([0.5, 0.3, 0.2]), {}, [0.5, 0.3, 0.2]),
        (np.log([0.5, 0.3, 0.2]), {"top_p": 0.7}, [0.625, 0.375, 0]),
        (np.log([0.2, 0.3, 0.5]), {"top_k": 2}, [0, 0.375, 0.625]),
        (np.log([0.2, 0.3, 0.5]), {"top_k": 2, "top_p": 0.6}, [0, 0, 1]),
        (np.log([0.2, 0.5, 0.3]), {"temperature": 0}, [0, 1, 0]),
        ([-1, 2, 2, 2], {"top_k": 2}, [0, 0.5, 0.5, 0]),
    ],
)
def test_tokens_are_drawn_with_the_probability_that_both_sides_report(device, logits, sampling, expected):
    tokens, logprobs, _ = draw(logits, device, **sampling)
    assert np.exp(logprobs) == pytest.approx(np.array(expected)[tokens], rel=1e-5)
    assert np.bincount(tokens, minlength=len(expected)) / len(tokens) == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 0.9), (50, 1.0), (50, 0.9)])
def test_the_kept_set_is_transformers(device, top_k, top_p):
    logits = 3 * torch.randn(1, 5000, generator=torch.Generator().manual_seed(0))
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 5000)(None, logits))
    _, _, (kept,) = draw(logits[0], device, count=1, top_k=top_k, top_p=top_p)
    assert sorted(kept) == warped[0].isfinite().nonzero()[:, 0].tolist()


def test_a_huge_nucleus_is_cut_and_renormalised(device):
    _, logprobs, (kept,) = draw([0.0] * 5000, device, count=1, top_p=0.9)
    assert len(kept) == 1024
    assert logprobs[0] == pytest.approx(-math.log(1024))
