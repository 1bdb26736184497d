"""Adapters, against PEFT."""

import numpy as np
import pytest
import torch
from peft import PeftModel

from milepost import InputError
from milepost.config import LoraConfig
from milepost.models import Pretrained
from milepost.models.lora.layers import UP
from milepost.models.lora.merging import write_merged
from milepost.models.lora.peft import read_adapter, write_adapter
from milepost.trace import Span, Trace
from tests.support.models import (
    generate,
    load_decoder,
    load_reference,
    make_engine,
    make_trainer,
    named_gradients,
    random_tokens,
    random_traces,
    reference_logprobs,
    relative_error,
    request,
    sampled_span,
    save_model,
    weighted_loss,
)

TRACES = random_traces(np.random.default_rng(0), roots=2, longest=20)
ODD = LoraConfig(rank=3, alpha=5.0)
CASES = {
    "dense": ("qwen2", {}, ODD),
    "some": (
        "qwen3",
        {},
        LoraConfig(rank=1, alpha=2.5, targets=("v_proj", "layers.1.self_attn.q_proj", "up_proj")),
    ),
    "experts": ("qwen3_moe", {}, ODD),
    "experts alone": ("mixtral", {}, LoraConfig(rank=4, targets=("experts",))),
    "stacked experts": ("granitemoe", {}, ODD),
    "shared experts": ("glm4_moe", {}, ODD),
    "beside experts": ("glm4_moe", {}, LoraConfig(rank=2, targets=("gate_proj", "down_proj"))),
    "general": ("phi3", {"pad_token_id": 1}, ODD),
    "general, transposed": ("gpt2", {}, ODD),
    "general, with experts": ("qwen3_moe", {"hidden_act": "gelu"}, ODD),
}


def disturbed(trainer):
    """A new adapter changes nothing, and half of it has no gradient."""
    generator = torch.Generator().manual_seed(0)
    for name, master in trainer.state().masters.items():
        if name.endswith(UP):
            master.copy_(0.05 * torch.randn(master.shape, generator=generator))
    trainer._copy_masters()
    return trainer


def as_peft(model, factors, adapter, folder):
    folder.mkdir()
    write_adapter(factors, adapter, str(model), folder)
    return folder


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize(("family", "shape", "lora"), CASES.values(), ids=CASES)
def test_peft_and_a_merged_model_agree_with_an_adapter(tmp_path, family, shape, lora):
    model = save_model(tmp_path / "model", family, **shape)
    trainer = make_trainer(model, lora=lora)
    with torch.no_grad():
        of_base = reference_logprobs(load_reference(model), TRACES)
    assert relative_error(trainer.forward(TRACES).logprobs, of_base) < 1e-5

    factors, architecture = dict(disturbed(trainer).weights()), trainer.model.architecture
    folder = as_peft(model, factors, architecture.adapter, tmp_path / "adapter")
    torch.testing.assert_close(read_adapter(folder), factors, rtol=0, atol=0)
    peer = PeftModel.from_pretrained(load_reference(model), folder, is_trainable=True).eval()
    assert peer.get_nb_trainable_parameters()[0] == architecture.adapter_parameters
    expected, weights = reference_logprobs(peer, TRACES), torch.randn(len(of_base))
    actual = trainer.forward_backward(TRACES, weighted_loss, {"weights": weights}).scores.logprobs
    assert relative_error(actual, expected) < 1e-5
    assert relative_error(actual, of_base) > 1e-3
    assert relative_error(trainer.forward(TRACES, reference=True).logprobs, of_base) < 1e-5

    (expected * weights).sum().backward()
    for parameter in peer.parameters():
        parameter.data = parameter.grad if parameter.requires_grad else parameter.data
    peer.save_pretrained(tmp_path / "gradients")
    gradients = read_adapter(tmp_path / "gradients")
    for name, gradient in named_gradients(trainer).items():
        assert relative_error(gradient, gradients[name]) < 1e-4, name

    base, merged = Pretrained(str(model)), tmp_path / "merged"
    merged.mkdir()
    base.write_description((), torch.float32, merged)
    assert write_merged(base, architecture, factors, torch.float32, merged) == 0
    with torch.no_grad():
        assert relative_error(reference_logprobs(load_reference(merged), TRACES), actual) < 1e-5


@pytest.mark.parametrize("case", ["dense", "some", "shared experts"])
def test_an_engine_and_a_trainer_agree_to_the_bit(tmp_path, device, dtype, case):
    family, shape, lora = CASES[case]
    trainer = disturbed(make_trainer(save_model(tmp_path, family, **shape), device, dtype, lora=lora))
    rng = np.random.default_rng(0)
    prompts = [random_tokens(rng, length) for length in (1, 7, 33, 90, 20)]
    replies = generate(make_engine(trainer.model), [request(p, n, 3 + 2 * n) for n, p in enumerate(prompts)])
    traces = [Trace((sampled_span(r.tokens, Span(p)),)) for p, r in zip(prompts, replies, strict=True)]
    sampled = torch.from_numpy(np.concatenate([reply.sampled.logprobs for reply in replies]))
    trained = trainer.forward_backward(traces, weighted_loss, {"weights": sampled}).scores.logprobs
    assert torch.equal(trained, sampled)
    assert not torch.equal(trainer.forward(traces, reference=True).logprobs, sampled)


def test_an_update_too_small_for_bf16_weights_is_computed_with_and_its_loss_in_a_merge_is_measured(
    tiny, tmp_path
):
    trainer = make_trainer(
        tiny, dtype=torch.bfloat16, lora=LoraConfig(rank=1, alpha=1.0, targets=("o_proj",))
    )
    projection = trainer.model.layers[0].output
    with torch.no_grad():
        projection.weight.fill_(1.0)
        projection.low_rank.up.fill_(1.0)
        projection.low_rank.down.zero_()[0, 0] = 0.001
        x = torch.zeros(1, projection.weight.shape[1], dtype=torch.bfloat16)
        x[0, :2] = torch.tensor([1.0, -1.0])
        assert projection(x).float().mean().item() == pytest.approx(0.001, rel=0.01)

    factors = {name: torch.full_like(factor, 1e-4) for name, factor in trainer.weights()}
    shape = trainer.model.architecture
    assert write_merged(Pretrained(str(tiny)), shape, factors, torch.bfloat16, tmp_path) > 0.9


def test_the_base_is_held_once_and_never_written(tiny_mixture):
    trainer = disturbed(make_trainer(tiny_mixture, dtype=torch.bfloat16, lora=ODD, weight_decay=0.1, lr=0.1))
    engines = trainer.model.copy()
    engine, base = make_engine(engines), load_decoder(tiny_mixture, dtype=torch.bfloat16).named_weights()
    for version in range(1, 101):
        if version % 50 == 0:
            trainer.forward_backward(TRACES, weighted_loss, {"weights": trainer.forward(TRACES).logprobs})
            assert trainer.step(1).grad_norm > 0
        assert not engine.begin_update(version).keys() & base.keys()
        engine.end_update(version)
    ours, theirs = trainer.model.named_weights(), engines.named_weights()
    assert all(torch.equal(ours[name], weight) for name, weight in base.items())
    assert {name for name in ours if ours[name].data_ptr() == theirs[name].data_ptr()} == base.keys()
    assert [spec.name for spec in trainer.source.specs] == [name for name in ours if name not in base]


@pytest.mark.parametrize("target", ["query", "proj", "experts", "lm_head", "layers.2.mlp.up_proj"])
def test_a_target_that_matches_nothing_is_refused(tiny, target):
    with pytest.raises(InputError, match=rf'holds "{target}", which matches nothing.*q_proj, k_proj'):
        load_decoder(tiny, lora=LoraConfig(targets=("q_proj", target)))
