import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from milepost import InputError
from milepost.kernels.formats import FORMATS
from tests.support.models import (
    CPU,
    all_logits,
    load_decoder,
    load_reference,
    make_trainer,
    named_gradients,
    random_tokens,
    random_traces,
    reference_logprobs,
    relative_error,
    save_model,
    weighted_loss,
)
from tests.support.quantised import reference_rounding

TOKENS = random_tokens(np.random.default_rng(0), 24)


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """It has biases, a dense layer, shared experts, and matrices that end within a block of 128."""
    return save_model(tmp_path_factory.mktemp("glm"), "glm4_moe", hidden_size=160, moe_intermediate_size=96)


@pytest.mark.parametrize("name", FORMATS)
def test_the_engines_packed_model_has_the_trainers_bits(glm, name, dtype, device):
    trained = load_decoder(glm, device, dtype, precision=name)
    packed, plan = trained.for_engine(), trained.architecture.quantisation
    logits = all_logits(trained, TOKENS)
    assert torch.equal(all_logits(packed, TOKENS), logits)
    assert torch.equal(all_logits(packed, TOKENS[:5]), logits[:5])
    assert relative_error(logits, all_logits(load_decoder(glm, device, dtype), TOKENS)) > 0.01

    held, plain = (sum(tensor.nbytes for tensor in model.tensors()) for model in (packed, trained))
    assert plain - held == plan.parameters * dtype.itemsize - plan.nbytes > 0


@pytest.mark.parametrize("name", ["int4", "mxfp4"])
def test_logprobs_and_gradients_are_those_of_transformers_with_rounded_weights(tiny, name):
    reference, traces = load_reference(tiny), random_traces(np.random.default_rng(1), roots=1, longest=6)
    for module in reference.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = reference_rounding(module.weight, name)
    expected = reference_logprobs(reference, traces)
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    (expected * weights).sum().backward()

    trainer = make_trainer(tiny, precision=name)
    result = trainer.forward_backward(traces, weighted_loss, {"weights": weights})
    assert relative_error(result.scores.logprobs, expected) < 1e-5
    for weight, gradient in named_gradients(trainer).items():
        assert relative_error(gradient, reference.get_parameter(weight).grad) < 1e-4, weight


@pytest.mark.parametrize("name", ["fp8", "mxfp8", "nvfp4"])
def test_each_token_is_rounded_by_itself_and_gradients_pass_the_rounding(glm, name):
    """Of one product, since in a whole model an input's last bit would decide which way it rounds."""
    down, generator = (
        load_decoder(glm, precision=name).layers[1].mlp.shared.down,
        torch.Generator().manual_seed(0),
    )
    x, grad = (
        torch.randn(9, 96, generator=generator).requires_grad_(),
        torch.randn(9, 160, generator=generator),
    )
    (result := down(x)).backward(grad)
    tokens = torch.cat([reference_rounding(token[None], name) for token in x])
    weight = reference_rounding(down.weight, name)
    assert relative_error(result, tokens @ weight.T) < 1e-6
    assert relative_error(x.grad, grad @ weight) < 1e-6
    assert relative_error(down.weight.grad, grad.T @ tokens) < 1e-6


def test_experts_gradients_are_those_of_their_rounded_weights(tiny_mixture):
    traces = random_traces(np.random.default_rng(1), roots=1, longest=6)
    ours, plain = make_trainer(tiny_mixture, precision="int4"), make_trainer(tiny_mixture)
    for name in ours.model.architecture.quantisation.unit_of:
        weight = plain.model.named_weights()[name]
        weight.copy_(reference_rounding(weight, "int4"))
    for trainer in (ours, plain):
        trainer.forward_backward(
            traces, weighted_loss, {"weights": torch.ones(sum(t.sampled_tokens for t in traces))}
        )
    assert all(map(torch.equal, named_gradients(ours).values(), named_gradients(plain).values()))


def test_runs_of_experts_and_tokens_give_the_bits_of_the_whole(glm, monkeypatch):
    model = load_decoder(glm, precision="nvfp4")
    whole = all_logits(model, TOKENS)
    monkeypatch.setattr("milepost.kernels.plain.quantised.VALUES_AT_A_TIME", 1000)
    assert torch.equal(all_logits(model, TOKENS), whole)
    assert torch.equal(all_logits(model.for_engine(), TOKENS), whole)


def test_patterns_keep_matrices_as_they_are(glm):
    model = load_decoder(glm, precision="int4", keep_bf16=("layers.[01]", "down_proj", "shared_experts"))
    weights = model.for_engine().named_weights()
    packed = {name.removesuffix(".weight_packed") for name in weights if name.endswith("_packed")}
    attention = [f"self_attn.{part}_proj" for part in "qkvo"]
    experts = [f"mlp.experts.{n}.{part}_proj" for n in range(12) for part in ("gate", "up")]
    assert packed == {f"model.layers.2.{module}" for module in attention + experts}
    assert torch.equal(all_logits(model.for_engine(), TOKENS), all_logits(model, TOKENS))


@pytest.mark.parametrize(
    ("family", "settings", "keep", "message"),
    [
        ("qwen3", {}, ("lm_head",), '"lm_head", which matches no matrix'),
        ("qwen3", {}, ("k_proj",), "k_proj but not model.layers.0.self_attn.q_proj"),
        ("qwen3", {}, ("layers",), "leaves it no matrix"),
        (
            "qwen3",
            {"intermediate_size": 48},
            (),
            "multiple of 32 inputs, and model.layers.0.mlp.down_proj has 48",
        ),
        ("granitemoe", {}, (), 'Add "experts" to model.keep_bf16'),
        ("qwen3", {"hidden_act": "gelu"}, (), "needs Milepost's own decoder"),
    ],
)
def test_what_a_format_cannot_serve_is_refused(tmp_path, family, settings, keep, message):
    folder = save_model(tmp_path, family, **settings)
    with pytest.raises(InputError, match=message):
        load_decoder(folder, precision="int4", keep_bf16=keep)


def test_the_remedy_for_stacked_experts_works(tmp_path):
    model = load_decoder(save_model(tmp_path, "granitemoe"), precision="int4", keep_bf16=("experts",))
    assert torch.equal(all_logits(model.for_engine(), TOKENS), all_logits(model, TOKENS))


def test_patterns_without_a_low_precision_are_refused(tiny):
    with pytest.raises(InputError, match="keep_bf16 has no effect"):
        load_decoder(tiny, keep_bf16=("layers.0",))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {}, "k_proj.weight is missing"),
        (lambda k: {"k_proj": k[:3]}, r"k_proj.weight is \[3, 64\]"),
    ],
)
def test_a_damaged_matrix_is_named_as_an_engine_packs_it(tiny, tmp_path, change, message):
    file = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    weights, name = load_file(file), "model.layers.1.self_attn.{}.weight"
    changed = {
        name.format(key): value.clone() for key, value in change(weights.pop(name.format("k_proj"))).items()
    }
    save_file(weights | changed, file)
    plan = load_decoder(tiny, precision="fp8").architecture.quantisation
    with pytest.raises(ValueError, match=message):
        list(plan.pack(load_file(file).items(), torch.float32, CPU))
