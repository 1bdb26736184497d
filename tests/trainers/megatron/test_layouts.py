"""Real Megatron Core, in rank processes, against the trainer on one device."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from milepost import InputError
from milepost.trainers.snapshots import hash_file
from tests.support.models import load_reference, make_trainer, relative_error, save_model, save_state
from tests.support.ranks import allow_megatron, rank_processes, sharded_trainer
from tests.support.routes import with_random_routes
from tests.trainers.contract import PLAIN, RNG, TRACES, assert_close, assert_equal, backward, check_contract

pytestmark = pytest.mark.integration
BF16, LONG = torch.bfloat16, pytest.mark.long
TENSOR, PIPELINE, CONTEXT, EXPERT = (
    {f"{key}_ranks": 2} for key in ("tensor", "pipeline", "sequence", "expert")
)
FOUR, RECOMPUTED = {"ranks": 4}, {"recompute_activations": True}
ODD = {"tie_word_embeddings": False, "vocab_size": 273, "attention_bias": True, "mlp_bias": True}
YARN = {
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 0.7}
    | {"mscale_all_dim": 1.0, "original_max_position_embeddings": 128}
}


@pytest.fixture
def megatron(monkeypatch, tmp_path, device):
    allow_megatron(monkeypatch, device)

    def start(model, *arguments, **settings):
        if device.type == "cuda" and settings.get("pipeline_ranks", 1) > 1:
            pytest.skip("a pipeline's ranks cannot share a GPU")
        return sharded_trainer(model, tmp_path, device, *arguments, backend="megatron", **settings)

    return start


def case(name, family, shape, settings, *marks):
    return pytest.param(family, shape, settings, id=name, marks=marks)


@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        case("tensor", "llama", ODD, TENSOR | {"paused_state": "host"}),
        case("pipeline", "qwen3_moe", {}, PIPELINE | RECOMPUTED),
        case("context", "deepseek_v3", YARN, CONTEXT),
        case("expert", "granitemoe", {}, EXPERT | {"optimizer_state": "host", "paused_state": "host"}),
        case(
            "four ranks",
            "glm_moe_dsa",
            {"rms_norm_eps": 0.01},
            FOUR | TENSOR | PIPELINE | EXPERT | RECOMPUTED,
        ),
        case("alone", "qwen3", {}, {"ranks": 1}, LONG),
        case("data", "qwen2", {}, {"ranks": 3}, LONG),
        case("window", "mistral", {"sliding_window": 9}, FOUR | TENSOR | CONTEXT | RECOMPUTED, LONG),
        case("tied lanes", "qwen3", {}, FOUR | PIPELINE, LONG),
        case("three stages", "glm4_moe", {}, {"ranks": 3, "pipeline_ranks": 3}, LONG),
        case("frozen", "mixtral", {}, FOUR | TENSOR | EXPERT | {"freeze_experts": True}, LONG),
        case("copied experts", "glm4_moe", {"partial_rotary_factor": 0.5}, TENSOR, LONG),
        case("latent heads", "deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}, TENSOR, LONG),
        case("sparse context", "glm_moe_dsa", YARN, FOUR | TENSOR | CONTEXT | {"expert_ranks": 4}, LONG),
        case("all", "glm_moe_dsa", {}, {"ranks": 8} | TENSOR | PIPELINE | CONTEXT | EXPERT, LONG),
    ],
)
def test_a_layout_keeps_the_contract(megatron, tmp_path, device, family, shape, settings):
    model = save_model(tmp_path / "model", family, **shape)
    one = make_trainer(model, device, **PLAIN, freeze_experts=settings.get("freeze_experts", False))
    with megatron(model, keep_reference=True, **PLAIN | settings) as several:
        check_contract(several, one, model, tmp_path, assert_close)
    assert not rank_processes()


@LONG
def test_in_bf16_state_moves_between_layouts_placements_and_backends(megatron, tmp_path, device):
    model = save_model(tmp_path / "model", "qwen3_moe")
    one = make_trainer(model, device, BF16, **PLAIN)
    disk = {"optimizer_state": "disk", "paused_state": "disk", "scratch_dir": tmp_path}
    saved, scores = save_state(one, tmp_path / "0"), []
    trainers = [
        lambda: megatron(model, BF16, **PLAIN | TENSOR | EXPERT | disk),
        lambda: sharded_trainer(model, tmp_path, device, BF16, **PLAIN),
        lambda: megatron(model, BF16, **PLAIN | CONTEXT | {"paused_state": "host"}),
    ]
    for number, start in enumerate(trainers, 1):
        with start() as several:
            several.restore(saved)
            again = save_state(several, tmp_path / f"{number}-again")
            assert sorted(map(hash_file, again.files)) == sorted(map(hash_file, saved.files))
            several.sleep()
            several.wake()
            scores.append(backward(several).scores.logprobs)
            assert relative_error(scores[-1], backward(one).scores.logprobs) < 1e-2
            assert several.step(1) == pytest.approx(one.step(1), rel=5e-2)
            one.restore(saved := save_state(several, tmp_path / str(number)))
            several.snapshot(whole_state=False, copy=False).write(tmp_path / f"{number}-model")
        assert_equal(load_file(tmp_path / f"{number}-model/model.safetensors"), dict(one.weights()))
    assert relative_error(scores[0], scores[-1]) > 5e-2


@LONG
@pytest.mark.parametrize("moments", ["fp32", "bf16"])
def test_streamed_state_gives_the_same_bits(megatron, tiny, tmp_path, moments):
    results = []
    for place in ("device", "disk"):
        state = {"optimizer_state": place, "optimizer_moments": moments}
        state |= {"scratch_dir": tmp_path} if place == "disk" else {}
        with megatron(tiny, BF16, lr=1e-2, weight_decay=0.1, **FOUR | TENSOR | PIPELINE | state) as several:
            for _ in range(3):
                backward(several)
                several.step(1)
            files = save_state(several, tmp_path / place).files
            results.append((sorted(map(hash_file, files)), several.forward(TRACES).logprobs.tolist()))
    assert results[0] == results[1]


@LONG
@pytest.mark.parametrize("family", ["deepseek_v3", "glm_moe_dsa"])
def test_latent_attention_in_bf16_is_near_fp32(megatron, tmp_path, device, family):
    """Every token is chosen, and the experts are given, or rounding would change those choices too."""
    model = save_model(tmp_path / "model", family, index_topk=512)
    one = make_trainer(model, device, **PLAIN)
    routed = with_random_routes(TRACES, one.model.architecture.mixture, RNG)
    with megatron(model, BF16, **PLAIN | TENSOR) as several:
        assert relative_error(*(backward(own, routed).scores.logprobs for own in (several, one))) < 1e-2
        assert several.step(1) == pytest.approx(one.step(1), rel=2e-2)


@LONG
def test_matrices_decay_and_vectors_do_not(megatron, tiny, tmp_path, device):
    one = make_trainer(tiny, device, lr=0.1, weight_decay=1.0)
    with megatron(tiny, ranks=3, lr=0.1, weight_decay=1.0) as several:
        one.step(1), several.step(1)
        assert_close(save_state(several, tmp_path / "state").read().masters, dict(one.weights()))


@LONG
def test_experts_that_were_saved_stacked_keep_their_names(megatron, tmp_path, device):
    model = save_model(tmp_path / "model", "deepseek_v3")
    save_file(load_reference(model).state_dict(), model / "model.safetensors")
    with megatron(model, keep_reference=True, **PLAIN | EXPERT) as several:
        assert "model.layers.1.mlp.experts.gate_up_proj" in [spec.name for spec in several.source.specs]
        check_contract(several, make_trainer(model, device, **PLAIN), model, tmp_path, assert_close)


@LONG
def test_a_weight_that_only_the_last_stage_misses_is_named(megatron, tmp_path):
    model = save_model(tmp_path / "model")
    weights = {name: weight.clone() for name, weight in load_file(model / "model.safetensors").items()}
    del weights["model.norm.weight"]
    save_file(weights, model / "model.safetensors")
    with (
        pytest.raises(InputError, match=r"missing, such as model\.norm\.weight"),
        megatron(model, **PIPELINE),
    ):
        pass


@LONG
def test_on_a_cpu_it_is_refused(tiny, tmp_path):
    refused = pytest.raises(InputError, match=r'needs GPUs\. On a CPU, use "fsdp"')
    with refused, sharded_trainer(tiny, tmp_path, ranks=1, backend="megatron"):
        pass
