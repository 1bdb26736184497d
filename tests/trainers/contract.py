"""What every trainer on ranks must do, judged by the trainer on one device, which transformers judges.

It is one walk, since starting the ranks takes far longer than all of it.
"""

import asyncio
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from milepost.algorithms import policy_loss
from milepost.config import AlgorithmConfig
from milepost.models import Pretrained, Wanted
from milepost.runtime.calls import ping
from milepost.trace import Span, Trace
from milepost.trainers.snapshots import hash_file
from milepost.weights import checksums
from milepost.weights.checksum import fp32_checksums
from milepost.weights.pieces import pieces_by_rank, ranks_of
from tests.support.models import CPU, named_gradients, random_tokens, random_traces, sampled_span, save_state
from tests.support.routes import with_random_routes

RNG = np.random.default_rng(0)
TRACES = random_traces(RNG, roots=4, longest=50)
TRACES.append(
    Trace((sampled_span([5, 6], Span(random_tokens(RNG, 9)), 0.7, (np.int32([5, 9]), np.int32([6, 2]))),))
)
LONE = [Trace((sampled_span([7], Span(np.int32([3]))),))]
"""One row, which leaves every other rank with nothing to train."""
LOSS = partial(policy_loss, AlgorithmConfig(correction="none"))
# With these, Adam's first moment is the latest gradient, which is how one can be read from a checkpoint.
PLAIN = {"lr": 1e-2, "betas": (0.0, 0.9), "max_grad_norm": 1e9, "tokens_per_microbatch": 150}


def backward(trainer, traces=TRACES, spoil=False, **options):
    count = sum(trace.sampled_tokens for trace in traces)
    advantages = torch.randn(count, generator=torch.Generator().manual_seed(count))
    advantages[-1] *= torch.nan if spoil else 1
    inputs = {"advantages": advantages, "sampled_logprobs": torch.zeros(count)}
    return trainer.forward_backward(traces, LOSS, inputs, **options)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, check_device=False)


def check_contract(several, one, model, folder, assert_alike):
    """Both are new fp32 trainers of `model` with the `PLAIN` settings, and `several` keeps a reference."""
    assert several.starting_checksums == fp32_checksums(Pretrained(str(model)).weights(), CPU)
    check_weights(several, one, folder / "start")
    mixture = one.model.architecture.mixture
    routed = with_random_routes(TRACES, mixture, np.random.default_rng(0)) if mixture else TRACES
    starting = one.forward(TRACES).logprobs
    wanted = Wanted(torch.tensor([[9, -1]] * sum(trace.sampled_tokens for trace in TRACES[:2])), top_k=2)
    assert_alike(several.forward(TRACES[:2], wanted=wanted), one.forward(TRACES[:2], wanted=wanted))
    assert not len(several.forward([]).logprobs)

    for number, calls in enumerate([[routed[:2], routed[2:]], [LONE]]):
        for traces in calls:
            check_pass(backward(several, traces), backward(one, traces), traces, mixture, assert_alike)
        backward(several, LONE, has_gradient=False)
        several.forward(LONE)  # It must leave nothing gathered behind, to go stale.
        gradients = named_gradients(one)
        assert several.step(1) == pytest.approx(one.step(1), rel=1e-5)

        saved = save_state(several, folder / str(number))
        assert saved.read().means.keys() == gradients.keys()
        for name, gradient in saved.read().means.items():
            # A lone row attends to itself whatever its query, so some gradients are rounding alone.
            error, size = (gradient - gradients[name].cpu()).norm(), gradients[name].norm().item()
            assert error <= 1e-5 * (max(size, 1) if calls == [LONE] else size), (name, number, error, size)
        one.restore(saved)
        several.sleep()
        asyncio.run(several.source.on_ranks(ping))
        several.wake()
    check_weights(several, one, folder / "trained")
    assert_alike(several.forward(routed, reference=True).logprobs, starting)
    assert not torch.allclose(several.forward(TRACES).logprobs, starting)
    check_state(several, one, folder, assert_alike)


def check_pass(actual, expected, traces, mixture, assert_alike):
    assert_alike(actual.scores, expected.scores)
    assert actual.sums == pytest.approx(expected.sums, rel=1e-5, abs=1e-5)
    if mixture:  # Ranks cut the batch otherwise than one device, and so repeat other prefixes.
        assert actual.routing.loads.sum(1).tolist() == [actual.rows * mixture.chosen] * len(mixture.layers)
        assert actual.routing.replayed == actual.rows * len(mixture.layers) * (traces is not LONE)
        assert (actual.routing.overruled > 0) == (traces is not LONE)


def check_weights(several, one, folder):
    """Both ways out give the same bits: whole, and as the rows that each rank sends."""
    expected, source = dict(one.weights()), several.source
    several.snapshot(whole_state=False, copy=False).write(folder)
    assert_equal(load_file(folder / "model.safetensors"), expected)
    by_rank, times_sent = (
        asyncio.run(pieces_by_rank(source)),
        {n: np.zeros(len(w)) for n, w in expected.items()},
    )
    for piece in (piece for rank in ranks_of(0, source) for piece in by_rank[rank]):
        rows = slice(piece.first_row, piece.first_row + piece.shape[0])
        assert checksums([(piece.name, expected[piece.name][rows])]) == {piece.name: piece.checksum}
        times_sent[piece.name][rows] += 1
    assert all((counts == 1).all() for counts in times_sent.values())


def check_state(several, one, folder, assert_alike):
    """It takes one device's state, and neither a skipped update nor a later one changes a copy of that."""
    backward(one)
    one.step(1)
    saved = save_state(one, folder / "one")
    several.restore(saved)
    backward(several, TRACES[:2], spoil=True)
    assert not several.step(1).applied
    assert_alike(several.forward(TRACES[:2]).logprobs, one.forward(TRACES[:2]).logprobs)
    held = several.snapshot(whole_state=True, copy=True)

    backward(one, TRACES[:2]), backward(several, TRACES[:2])
    assert several.step(1) == pytest.approx(one.step(1), rel=1e-5)
    assert several.position().updates == one.position().updates
    written = held.write(folder / "several")
    assert {path.relative_to(folder / "several"): digest for path, digest in written.items()} == {
        path.relative_to(saved.folder): hash_file(path) for path in saved.files
    }
