import math
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from milepost.kernels import select_kernels
from milepost.models import NO_ID, Distributions, Wanted, head, score_tokens
from tests.support.models import CPU, relative_error


def head_only(weight):
    return SimpleNamespace(
        value_head=None,
        head=weight,
        device=weight.device,
        dtype=weight.dtype,
        kernels=select_kernels(weight.device),
    )


def test_temperature_divides_the_logits():
    model = head_only(torch.tensor([[0.0, 0.0], [math.log(2), 0.0]]))
    scores = score_tokens(
        model, torch.tensor([[1.0, 0.0]]), torch.tensor([1]), Distributions.of([0.5], [None], CPU)
    )
    assert scores.logprobs.item() == pytest.approx(math.log(0.8))


def test_chunks_give_the_values_and_gradients_of_whole_logits(device, monkeypatch):
    monkeypatch.setattr(head, "chunk_bytes", lambda device: 8 * 300 * 4)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 16, device=device, requires_grad=True) for rows in (37, 300))
    tokens, temperatures = torch.randint(3, 300, (37,), device=device), (torch.rand(37) + 0.5).tolist()
    kept = [np.int32([token, 0, 1, 2]) if row % 3 else None for row, token in enumerate(tokens.tolist())]
    scores = score_tokens(head_only(weight), hidden, tokens, Distributions.of(temperatures, kept, device))

    banned = torch.tensor(
        [[ids is not None and n not in ids for n in range(300)] for ids in kept], device=device
    )
    logits = hidden.double() @ weight.double().T / torch.tensor(temperatures, device=device)[:, None]
    whole = torch.distributions.Categorical(logits=logits.masked_fill(banned, -1e4))
    expected = (whole.log_prob(tokens), whole.entropy())
    grads = list(torch.randn(2, 37, device=device))

    actual = [*scores[:2], *torch.autograd.grad(scores[:2], (hidden, weight), grads)]
    wanted = [*expected, *torch.autograd.grad(expected, (hidden, weight), grads)]
    assert max(map(relative_error, actual, wanted)) < 1e-5


def test_kept_logits_save_a_product_for_each_chunk_and_change_no_bit(device, dtype, monkeypatch):
    monkeypatch.setattr(head, "chunk_bytes", lambda device: 8 * 300 * dtype.itemsize)
    hidden, weight = (torch.randn(rows, 16).to(device, dtype).requires_grad_() for rows in (24, 300))
    tokens, model, products = torch.randint(300, (24,), device=device), head_only(weight), []
    distributions, product = Distributions.of([0.7] * 24, [None] * 24, device), model.kernels.product
    model.kernels = replace(model.kernels, product=lambda *inputs: products.append(1) or product(*inputs))

    def gradients(keeps_logits):
        products.clear()
        scores = score_tokens(model, hidden, tokens, distributions, keeps_logits=keeps_logits)
        return torch.autograd.grad(scores.logprobs.sum(), (hidden, weight)), len(products)

    (kept, fewer), (recomputed, more) = gradients(True), gradients(False)
    assert (fewer, more) == (3, 6)
    assert all(map(torch.equal, kept, recomputed))


@pytest.mark.parametrize("top_k", [0, 3])
def test_further_ids_have_the_scores_and_gradients_of_whole_logits(device, dtype, monkeypatch, top_k):
    monkeypatch.setattr(head, "chunk_bytes", lambda device: 8 * 40 * 8)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 16).div(2).to(device, dtype).requires_grad_() for rows in (37, 40))
    tokens, given = torch.randint(40, (37,), device=device), torch.randint(NO_ID, 40, (37, 9), device=device)
    distributions = Distributions.of([0.7] * 37, [None] * 37, device)
    scores = score_tokens(head_only(weight), hidden, tokens, distributions, Wanted(given, top_k))

    whole = (hidden.double() @ weight.double().T / 0.7).log_softmax(1)
    assert torch.equal(scores.ids[:, top_k:], given)
    expected = whole.gather(1, scores.ids.clamp(min=0)).exp() * (scores.ids != NO_ID)
    actual, tolerance = scores.id_logprobs.exp(), 1e-5 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(expected[:, :top_k], whole.topk(top_k).values.exp(), rtol=tolerance, atol=0)
    mix = torch.randn_like(actual)
    ours = (actual * mix).sum() + scores.logprobs.mean()
    theirs = (expected * mix).sum() + whole.gather(1, tokens[:, None]).mean()
    grads = [torch.autograd.grad(total, (hidden, weight)) for total in (ours, theirs)]
    assert max(map(relative_error, [actual, *grads[0]], [expected, *grads[1]])) < tolerance


class PeakBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.live.update(x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


def test_peak_memory_follows_the_chunk_and_not_the_token_count(monkeypatch):
    tokens, vocab = 2048, 4096
    hidden, weight = (torch.randn(rows, 8, requires_grad=True) for rows in (tokens, vocab))
    distributions = Distributions.of([1.0] * tokens, [None] * tokens, CPU)
    select_kernels(CPU).product(
        hidden.detach(), weight.detach()
    )  # The one-time probe is not the loss's memory.

    def peak(chunk_rows):
        monkeypatch.setattr(head, "chunk_bytes", lambda device: chunk_rows * vocab * 4)
        with PeakBytes() as meter:
            score_tokens(
                head_only(weight), hidden, torch.zeros(tokens).long(), distributions
            ).logprobs.sum().backward()
        return meter.peak

    assert peak(32) < tokens * vocab * 4 / 8
    assert peak(128) > 3 * peak(32)
