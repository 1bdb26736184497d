"""The trainer on a mixture of experts, against transformers."""

import numpy as np
import pytest
import torch

from milepost.models import Pretrained
from milepost.trace import Span, Trace
from milepost.trainers.held import Held
from tests.support.models import (
    MIXTURES,
    load_reference,
    make_trainer,
    named_gradients,
    random_traces,
    reference_logprobs,
    relative_error,
    sampled_span,
    save_model,
    save_state,
    weighted_loss,
)
from tests.support.routes import forcing_routes, reference_routes, routes_along, with_random_routes

TRACES = random_traces(np.random.default_rng(0), roots=2, longest=30)
WEIGHTS = torch.randn(sum(t.sampled_tokens for t in TRACES), generator=torch.Generator().manual_seed(0))


def backward(trainer, traces=TRACES):
    return trainer.forward_backward(traces, weighted_loss, {"weights": WEIGHTS})


def randomly_routed(folder):
    return with_random_routes(TRACES, Pretrained(str(folder)).architecture.mixture, np.random.default_rng(1))


def assert_gradients_match(trainer, reference, model, folder):
    """transformers holds its experts under other names than it saves them, so it saves its gradients."""
    for parameter in reference.parameters():
        parameter.data = parameter.grad
    reference.save_pretrained(folder)
    Pretrained(str(model)).write_description((), torch.float32, folder)
    expected = dict(Pretrained(str(folder)).weights())
    for name, gradient in named_gradients(trainer).items():
        assert (gradient.cpu() - expected[name]).norm() <= 2e-5 * expected[name].norm(), name


@pytest.mark.parametrize("family", MIXTURES)
def test_gradients_match_transformers(tmp_path, device, family):
    folder = save_model(tmp_path / "model", family)
    trainer, reference = make_trainer(folder, device, tokens_per_microbatch=100), load_reference(folder)
    (reference_logprobs(reference, TRACES) * WEIGHTS).sum().backward()
    assert backward(trainer).routing.replayed == 0
    assert_gradients_match(trainer, reference, folder, tmp_path / "gradients")


@pytest.mark.parametrize(
    "settings",
    [{}, {"tokens_per_microbatch": 60, "recompute_activations": True}, {"share_prefixes": False}],
    ids=["packed", "split and recomputed", "unshared"],
)
def test_replayed_experts_are_used_and_the_router_gets_its_gradient(tiny_mixture, tmp_path, device, settings):
    traces, reference, expected = randomly_routed(tiny_mixture), load_reference(tiny_mixture), []
    for span, _ in (pair for trace in traces for pair in trace.sampled_spans()):
        ids = torch.tensor(np.concatenate([part.tokens for part in span.path()])).long()
        with forcing_routes(reference, routes_along(span)):
            logits = reference(ids[None, :-1], logits_to_keep=len(span.tokens)).logits[0]
        expected.append(logits.log_softmax(-1).gather(1, ids[-len(logits) :, None])[:, 0])
    (torch.cat(expected) * WEIGHTS).sum().backward()

    trainer = make_trainer(tiny_mixture, device, **settings)
    assert relative_error(backward(trainer, traces).scores.logprobs, torch.cat(expected)) < 1e-6
    assert relative_error(trainer.forward(traces).logprobs, torch.cat(expected)) < 1e-6
    assert relative_error(trainer.forward(TRACES).logprobs, torch.cat(expected)) > 1e-2
    assert named_gradients(trainer)["model.layers.0.mlp.gate.weight"].norm() > 0
    assert_gradients_match(trainer, reference, tiny_mixture, tmp_path)


def test_the_reference_chooses_its_own_experts(tiny_mixture):
    trainer = make_trainer(tiny_mixture, keep_reference=True)
    assert torch.equal(
        trainer.forward(randomly_routed(tiny_mixture), reference=True).logprobs,
        trainer.forward(TRACES).logprobs,
    )


@pytest.mark.parametrize("recompute", [False, True])
def test_loads_and_disagreements_are_counted_once(tiny_mixture, recompute):
    tokens = np.arange(2, 22, dtype=np.int32)
    routes = reference_routes(load_reference(tiny_mixture), tokens).astype(np.uint8)
    for row in (3, 11, 19):  # In the last layer, so that no other choice follows from it.
        routes[row, -1, 0] = np.setdiff1d(np.arange(8), routes[row, -1])[0]
    reply = sampled_span([5], Span(tokens, routes=routes))
    trace = Trace((Span(reply.tokens, reply.parent, reply.sampled, routes=routes[:0]),))

    trainer = make_trainer(tiny_mixture, recompute_activations=recompute)
    counts = trainer.forward_backward([trace], weighted_loss, {"weights": torch.ones(1)}).routing
    assert (counts.overruled, counts.replayed) == (3, 40)
    assert counts.loads.tolist() == [np.bincount(routes[:, n].ravel(), minlength=8).tolist() for n in (0, 1)]


def test_a_batch_that_is_only_partly_routed_is_refused(tiny_mixture):
    with pytest.raises(ValueError, match="others have none"):
        make_trainer(tiny_mixture).forward([*randomly_routed(tiny_mixture), *TRACES])


@pytest.mark.parametrize("family", ["granitemoe", "glm4_moe"])
@pytest.mark.parametrize("freeze", [False, True])
def test_a_step_changes_all_but_the_router_bias_and_frozen_experts(tmp_path, device, family, freeze):
    folder = save_model(tmp_path / "model", family)
    trainer = make_trainer(folder, device, torch.bfloat16, lr=1e-2, freeze_experts=freeze)
    before = {name: weight.clone() for name, weight in trainer.weights()}
    backward(trainer, randomly_routed(folder))  # So that every expert has tokens.
    trainer.step(1)

    unchanged = {name for name, weight in trainer.weights() if torch.equal(weight, before[name])}
    fixed = {name for name in before if "correction_bias" in name}
    experts = {name for name in before if ".experts." in name or "put_linear" in name}
    assert unchanged == (fixed | experts if freeze else fixed)
    assert all(
        torch.equal(before[name].cpu(), dict(Pretrained(str(folder)).weights())[name]) for name in fixed
    )

    held = {t.data_ptr(): t.nbytes for t in trainer.model.tensors()}
    shape, optimizer = trainer.model.architecture, trainer.optimizer
    actual = sum(held.values()) + 4 * sum(master.nbytes for master in optimizer.masters.tensors)
    counts = Held.evenly(shape, trainer._config, torch.bfloat16, False)
    planned = counts.weight_bytes + counts.gradient_bytes + counts.optimizer_bytes(trainer._config)
    assert planned == pytest.approx(actual, rel=0.02)

    resumed = make_trainer(folder, device, torch.bfloat16, freeze_experts=freeze)
    resumed.restore(save_state(trainer, tmp_path / "state"))
    assert torch.equal(resumed.forward(TRACES).logprobs, trainer.forward(TRACES).logprobs)


def test_freezing_leaves_the_other_gradients_as_they_were(tiny_mixture):
    whole, frozen = make_trainer(tiny_mixture), make_trainer(tiny_mixture, freeze_experts=True)
    backward(whole), backward(frozen)
    gradients = named_gradients(whole)
    assert all(torch.equal(gradients[name], gradient) for name, gradient in named_gradients(frozen).items())


def test_copies_share_frozen_experts_alone(tiny_mixture):
    model = make_trainer(tiny_mixture, freeze_experts=True).model
    ours, theirs = model.named_weights(), model.copy().named_weights()
    shared = {name for name in ours if ours[name].data_ptr() == theirs[name].data_ptr()}
    assert shared == {name for name in ours if ".experts." in name}
