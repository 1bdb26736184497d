import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from milepost.config import TrainConfig
from milepost.trace import Span, Trace
from milepost.trainers import device as device_module
from milepost.trainers.memory import Budget, pass_bytes, plan_budget
from milepost.trainers.optimizer import learning_rate
from tests.support.models import (
    load_decoder,
    load_reference,
    make_trainer,
    named_gradients,
    random_tokens,
    random_traces,
    reference_logprobs,
    relative_error,
    sampled_span,
    save_model,
    save_state,
    weighted_loss,
)

TRACES = random_traces(np.random.default_rng(0), longest=60)
WEIGHTS = torch.randn(
    sum(trace.sampled_tokens for trace in TRACES), generator=torch.Generator().manual_seed(0)
)


def backward(trainer, weights=WEIGHTS):
    return trainer.forward_backward(TRACES, weighted_loss, {"weights": weights})


def snapshot(trainer):
    return {name: weight.clone() for name, weight in trainer.weights()}


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3", {}), ("qwen2", {"tie_word_embeddings": False}), ("mistral", {"sliding_window": 25})],
)
def test_a_packed_tree_has_transformers_logprobs_and_gradients(tmp_path, device, dtype, family, settings):
    trainer = make_trainer(save_model(tmp_path, family, **settings), device, dtype)
    reference = load_reference(tmp_path)
    expected = reference_logprobs(reference, TRACES)
    (expected * WEIGHTS).sum().backward()

    tolerance = 2e-5 if dtype == torch.float32 else 6e-2
    assert relative_error(backward(trainer).scores.logprobs, expected) < tolerance / 10
    gradients = named_gradients(trainer)
    for name, parameter in reference.named_parameters():
        assert relative_error(gradients[name], parameter.grad) < tolerance, name


@pytest.mark.parametrize(
    "settings",
    [{"tokens_per_microbatch": 1}, {"tokens_per_microbatch": 200}, {"recompute_activations": True}],
)
def test_results_do_not_depend_on_how_the_batch_is_cut_or_recomputed(tiny, device, settings):
    whole, cut = make_trainer(tiny, device), make_trainer(tiny, device, **settings)
    expected, actual = backward(whole), backward(cut)
    assert torch.equal(actual.scores.logprobs, expected.scores.logprobs)
    assert actual.sums == pytest.approx(expected.sums, rel=1e-4)
    assert (actual.rows > expected.rows) == ("tokens_per_microbatch" in settings)
    assert max(map(relative_error, cut.optimizer.gradients, whole.optimizer.gradients)) < 1e-5


@pytest.mark.parametrize("settings", [{}, {"sliding_window": 9}])
def test_packed_sequences_do_not_see_each_other(tmp_path, device, settings):
    trainer, rng = make_trainer(save_model(tmp_path, "mistral", **settings), device), np.random.default_rng(0)
    a, other_a, b, long = (
        Trace((sampled_span(random_tokens(rng, count - 10), Span(random_tokens(rng, 10))),))
        for count in (30, 30, 25, 54)
    )
    long_alone, b_alone = trainer.forward([long]).logprobs, trainer.forward([b]).logprobs
    assert torch.equal(trainer.forward([a, b]).logprobs[20:], b_alone)
    assert torch.equal(trainer.forward([other_a, b]).logprobs[20:], b_alone)
    assert torch.equal(trainer.forward([long]).logprobs, long_alone)


def test_updates_are_adamw_with_warm_up_clipping_and_decay(tiny, device):
    settings = {"lr": 1e-2, "betas": (0.8, 0.9), "weight_decay": 0.5, "max_grad_norm": 2.0, "warmup_steps": 2}
    trainer, reference = make_trainer(tiny, device, **settings), load_reference(tiny)
    matrices, vectors = ([p for p in reference.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.9))

    norms = []
    for lr, denominator in [(5e-3, 10), (1e-2, 5000), (1e-2, 100)]:
        backward(trainer)
        update = trainer.step(denominator)
        optimizer.zero_grad()
        ((reference_logprobs(reference, TRACES) * WEIGHTS).sum() / denominator).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(reference.parameters(), 2.0).item())
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        assert update == (pytest.approx(norms[-1], rel=1e-3), lr, True)
    assert min(norms) < 2.0 < max(norms)
    for name, weight in trainer.weights():
        assert relative_error(weight, reference.get_parameter(name)) < 1e-3, name


def test_updates_too_small_for_bf16_add_up_in_the_master_weights(tiny):
    trainer = make_trainer(tiny, dtype=torch.bfloat16, lr=5e-4)
    before = trainer.model.norm.detach().clone()
    assert torch.equal(before + 5e-4, before)
    for _ in range(20):
        (-trainer.model.norm.sum()).backward()
        trainer.step(1)
    assert (trainer.model.norm > before).all()


def test_a_non_finite_gradient_leaves_weights_and_optimizer_unchanged(tiny, device, dtype):
    hit, spared = (make_trainer(tiny, device, dtype, lr=1e-2, warmup_steps=3) for _ in range(2))
    before = snapshot(hit)
    backward(hit, WEIGHTS.index_fill(0, torch.tensor(3), torch.nan))
    assert not hit.step(1).applied
    torch.testing.assert_close(snapshot(hit), before, rtol=0, atol=0)

    for trainer in (hit, spared):
        backward(trainer)
        assert trainer.step(1).applied
    torch.testing.assert_close(snapshot(hit), snapshot(spared), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("free_bytes", "setting", "passes"),
    [(2**34, None, 1), (2**20, None, 2), (2**34, True, 2), (2**20, False, 1)],
)
def test_layers_are_recomputed_when_memory_is_short_or_when_asked(
    tiny, monkeypatch, free_bytes, setting, passes
):
    monkeypatch.setattr(device_module, "free_bytes", lambda device: free_bytes)
    trainer, calls = make_trainer(tiny, tokens_per_microbatch=10**6, recompute_activations=setting), []
    trainer.model.layers[0].register_forward_pre_hook(lambda *_: calls.append(1))
    backward(trainer)
    assert len(calls) == passes


def test_the_micro_batch_follows_free_memory_and_recomputes_rather_than_become_tiny(tmp_path):
    model = load_decoder(save_model(tmp_path, num_hidden_layers=24))

    def budget(megabytes, **settings):
        return plan_budget(
            model, TrainConfig(**settings), pass_bytes(model.architecture, model.device) + megabytes * 2**20
        )

    small, large = (budget(megabytes, recompute_activations=False).tokens for megabytes in (20, 40))
    assert large == pytest.approx(2 * small, abs=1)
    assert budget(20).tokens > 4 * small == 4 * budget(20).tokens_without_recomputation
    ample = budget(10**4)
    assert ample.tokens < ample.tokens_with_logits < ample.tokens_without_recomputation
    assert ample.stretched_tokens == 16 * ample.tokens
    assert budget(20, recompute_activations=False).stretched_tokens == small
    assert budget(10**4, tokens_per_microbatch=64).stretched_tokens == 64


@pytest.mark.parametrize(
    ("saved", "setting", "expected"),
    [(500, None, 500), (1100, None, 1100), (1101, None, 1000), (500, 64, 64)],
)
def test_a_resumed_micro_batch_size_is_kept_unless_it_is_set_or_no_longer_fits(
    tiny, tmp_path, monkeypatch, saved, setting, expected
):
    state = save_state(make_trainer(tiny), tmp_path)
    state = state._replace(
        position=state.position._replace(microbatch_tokens=saved, stretched_tokens=2 * saved)
    )
    monkeypatch.setattr(device_module, "plan_budget", lambda *_: pytest.fail("measured before first use"))
    trainer = make_trainer(tiny, tokens_per_microbatch=setting)
    trainer.restore(state)
    monkeypatch.setattr(
        device_module, "plan_budget", lambda *_: Budget(setting or 1000, 700, 0, 2 * (setting or 1000))
    )
    assert trainer.budget == Budget(expected, 700, 0, 2 * expected)


def test_a_state_that_lacks_a_moment_is_refused(tiny, tmp_path):
    state, squares = (
        save_state(make_trainer(tiny), tmp_path),
        tmp_path / "optimizer/squares/model.safetensors",
    )
    save_file(
        {name: square.clone() for name, square in load_file(squares).items() if name != "model.norm.weight"},
        squares,
    )
    with pytest.raises(ValueError, match=r"missing, such as model\.norm\.weight"):
        make_trainer(tiny).restore(state)


@pytest.mark.parametrize("steps", [2, 4, 5, 8])
def test_a_linear_learning_rate_stays_in_range_whatever_the_runs_length_becomes(steps):
    config = TrainConfig(lr=1.0, warmup_steps=4, lr_schedule="linear")
    rates = [learning_rate(config, steps, done) for done in range(10)]
    assert all(0 <= rate <= 1 for rate in rates)
    assert all(rates[:steps])
