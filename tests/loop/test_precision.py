"""Whole runs in a low precision."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import milepost
from milepost import InputError
from milepost.checkpoints import export_run
from milepost.cli import app
from milepost.config import load_config
from milepost.kernels.formats import FORMATS
from tests.support.models import largest_gap, load_decoder, load_reference, save_model
from tests.support.quantised import reference_rounding
from tests.support.runs import PROMPTS, Finished, same_weights, two_ranks, write_lines

INT4 = ("model.precision=int4", 'model.keep_bf16=["layers.0.self_attn"]', "algorithm.kl_coef=0.1")


@pytest.fixture(scope="module")
def int4(train):
    return train(*INT4, "run.steps=3", "checkpoint.every=1", "checkpoint.keep=3")


def test_int4_is_exact_and_its_reference_is_quantised_too(int4):
    int4.assert_exact()
    assert int4.column("kl")[0] == 0 < int4.column("kl")[2]


@pytest.mark.parametrize("name", FORMATS)
def test_a_mixture_is_exact_end_to_end(train, tiny_mixture, name, device):
    train(
        f"model.path={tiny_mixture}", f"model.precision={name}", f"model.device={device.type}"
    ).assert_exact()


def test_fp8_gradients_change_the_update_a_little_and_stay_exact(train, device):
    settings = ["model.precision=fp8", f"model.device={device.type}"]
    usual, run = train(*settings, "run.steps=1"), train(*settings, "model.fp8_gradients=true")
    run.assert_exact()
    assert 0 < abs(run.column("grad_norm")[0] / usual.column("grad_norm")[0] - 1) < 0.05


def test_the_gap_of_rollout_alone_is_measured_and_corrected(train, capsys):
    run, uncorrected = (
        train("rollout.precision=fp8", f"algorithm.correction={c}") for c in ("truncate", "none")
    )
    assert all(1e-3 < gap < 0.2 for gap in run.column("logprob_gap/mean"))
    assert run.column("logprob_gap/tokens") == run.column("reply/tokens")
    assert run.replies() == uncorrected.replies()
    assert run.column("grad_norm")[0] != uncorrected.column("grad_norm")[0]
    shown = capsys.readouterr()
    assert "The engines alone compute" in shown.out
    assert "unpacked for each product" in " ".join(shown.out.split())
    assert "should be equal" not in shown.err


def test_an_adapter_rolls_out_on_a_quantised_base(train, tiny, tmp_path):
    run = train("rollout.precision=mxfp8", "lora.rank=4", "train.lr=0.1")
    assert all(1e-3 < gap < 0.2 for gap in run.column("logprob_gap/mean"))
    assert largest_gap(load_reference(tiny), run.samples(2)[::4]) > 2 * run.column("logprob_gap/max")[1]
    with pytest.raises(InputError, match="trained an adapter"):
        export_run(run.path, tmp_path / "out", None, packed=True)


def test_a_resume_is_exact(int4, train):
    resumed = Finished(milepost.train(train(*INT4, "run.steps=1").path / "config.toml", ["run.steps=3"]))
    assert resumed.untimed_metrics() == int4.untimed_metrics()
    assert same_weights(resumed, int4)


def test_transformers_loads_an_int4_export_as_the_model_that_sampled(int4, tmp_path):
    result = CliRunner().invoke(
        app, ["export", str(int4.path), str(tmp_path / "out"), "--step", "2", "--packed"]
    )
    assert result.exit_code == 0, result.output
    export_run(int4.path, tmp_path / "plain", 2)
    dtype = json.loads((tmp_path / "out/config.json").read_text())["dtype"]
    lines = int4.samples(3)[::4]
    rounding = {"float32": 1e-4, "bfloat16": 0.06}[dtype]
    assert largest_gap(load_reference(tmp_path / "out"), lines) < rounding
    assert largest_gap(load_reference(tmp_path / "plain"), lines) > rounding


@pytest.mark.parametrize("name", FORMATS)
def test_an_export_holds_the_engines_tensors_and_others_read_them(train, tmp_path, name):
    run = train("model.precision=bf16", f"rollout.precision={name}", "run.steps=1")
    export_run(run.path, tmp_path / "out", None, packed=True)
    shutil.rmtree(run.path / "checkpoints")
    export_run(run.path, tmp_path / "of-final", None, packed=True)
    engine = load_decoder(run.path / "final", dtype=torch.bfloat16, precision=name).for_engine()
    held = {name: weight.view(torch.uint8) for name, weight in engine.named_weights().items()}
    for folder in ("out", "of-final"):
        written = load_file(tmp_path / folder / "model.safetensors")
        assert written.keys() == held.keys()
        assert all(torch.equal(written[name].view(torch.uint8), held[name]) for name in held)

    theirs = load_reference(tmp_path / "out", dtype=torch.bfloat16)
    theirs(torch.tensor([[2]]))  # It unpacks them for its first pass.
    down = engine.layers[1].mlp.down
    ours = engine.kernels.unpack(down.quantised.matrices(down.weight), torch.bfloat16)[0]
    torch.testing.assert_close(theirs.model.layers[1].mlp.down_proj.weight, ours, rtol=2**-7, atol=0)


@pytest.mark.parametrize("name", ["fp8", "int4", "mxfp4"])
def test_transformers_reads_packed_experts(train, tiny_mixture, tmp_path, name):
    run = train(
        f"model.path={tiny_mixture}", "model.precision=bf16", f"rollout.precision={name}", "run.steps=1"
    )
    export_run(run.path, tmp_path / "out", None, pytest.fail, packed=True)
    theirs = load_reference(tmp_path / "out", dtype=torch.bfloat16).model.layers[1].mlp.experts.down_proj[5]
    trained = run.weights()["model.layers.1.mlp.experts.5.down_proj.weight"]
    torch.testing.assert_close(theirs, reference_rounding(trained, name).bfloat16(), rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.precision=fp8"], "takes the blocks of model.layers.0.mlp.experts.0.down_proj.weight"),
        (["model.precision=nvfp4"], "misreads the scales of experts"),
        (["model.precision=int4", 'model.keep_bf16=["layers.0"]'], "leaves out experts"),
    ],
)
def test_an_export_warns_of_what_transformers_would_misread(train, tmp_path, overrides, message):
    model = save_model(tmp_path / "model", "qwen3_moe", moe_intermediate_size=160)
    run = train(f"model.path={model}", "run.steps=1", "rollout.max_new_tokens=1", *overrides)
    with pytest.warns(UserWarning, match=message):
        export_run(run.path, tmp_path / "out", None, packed=True)


def test_an_evaluation_by_itself_measures_the_quantised_model(train, config, tmp_path):
    held_out = f"eval.data={write_lines(tmp_path / 'held.jsonl', [{'prompt': p} for p in PROMPTS])}"

    def reward(*overrides):
        result = CliRunner().invoke(app, ["eval", str(config), held_out, *overrides])
        return json.loads(result.stdout)["reward"]

    in_a_run = train("rollout.precision=mxfp4", "run.steps=1", held_out).evals()[0]["reward"]
    assert reward("rollout.precision=mxfp4") == in_a_run != reward()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.precision=fp8", "rollout.precision=int4"], "Set one of the two"),
        (["model.precision=int4", "lora.rank=4"], "Set rollout.precision in its place"),
        (["rollout.precision=fp8", "model.fp8_gradients=true"], 'needs model.precision = "fp8"'),
        (["rollout.precision=fp8", "algorithm.name=sft"], "samples nothing"),
        (["rollout.precision=mxfp8", "rollout.backend=sglang"], 'rollout.precision is "mxfp8".*Use "fp8"'),
        (["model.precision=int4", "rollout.backend=sglang"], 'model.precision is "int4".*Use "fp8"'),
    ],
)
def test_settings_that_do_not_go_together(config, overrides, message):
    with pytest.raises(InputError, match=message):
        load_config(config, overrides)


def test_an_unquantised_run_has_nothing_to_pack(plain, tmp_path):
    with pytest.raises(InputError, match="used no low precision"):
        export_run(plain.path, tmp_path / "out", None, packed=True)


@pytest.mark.parametrize(
    ("name", "transport"),
    [
        pytest.param("int4", "disk-delta", marks=pytest.mark.integration),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ("fp8", "p2p"),
                ("nvfp4", "broadcast"),
                ("int4", "broadcast"),
                ("mxfp8", "disk"),
                ("fp8", "shared-memory"),
            ]
        ),
    ],
)
def test_ranks_send_engine_processes_the_packed_weights(train, tiny_mixture, name, transport, device):
    settings = [f"model.path={tiny_mixture}", f"model.precision={name}", f"model.device={device.type}"]
    settings += [*two_ranks(device), "train.expert_ranks=2", f"weights.transport={transport}", "run.steps=3"]
    train(*settings).assert_exact()
