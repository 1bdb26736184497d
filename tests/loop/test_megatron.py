"""Whole runs in which only `[train]` differs from FSDP2's."""

import pytest

import milepost
from milepost.weights import transport_is_available
from tests.support.faults import before_training
from tests.support.models import largest_gap, load_reference, save_model
from tests.support.ranks import allow_megatron, rank_processes
from tests.support.runs import PROMPTS, Finished, same_weights, two_ranks, write_config, write_lines
from tests.support.scripted import save_chat_model

MEGATRON = "train.backend=megatron"
TENSOR = (MEGATRON, "train.ranks=2", "train.tensor_ranks=2")
PIPELINE = (MEGATRON, "train.ranks=2", "train.pipeline_ranks=2")
FSDP = ("train.backend=fsdp", "train.ranks=1", "train.tensor_ranks=1", "train.expert_ranks=1")


@pytest.fixture
def train(tiny_mixture, tmp_path, monkeypatch):
    allow_megatron(monkeypatch)
    config = write_config(tmp_path, tiny_mixture, PROMPTS)
    return lambda name, *settings: Finished(milepost.train(config, [f"run.dir={tmp_path / name}", *settings]))


def assert_on_policy(run, most=1e-5):
    assert run.column("logprob_gap/tokens") == run.column("reply/tokens")
    assert max(run.column("logprob_gap/max")) < most
    assert all(run.column("grad_norm"))


def assert_alike(run, other, *names):
    for name in names:
        assert run.column(name) == pytest.approx(other.column(name), rel=1e-3, abs=1e-6), name


@pytest.mark.integration
def test_a_run_learns_and_exports_as_with_fsdp_which_can_resume_it(train, tmp_path, capsys):
    settings = ["algorithm.kl_coef=0.1", "train.updates_per_step=2", "train.lr=1e-3"]
    settings += [f"eval.data={tmp_path / 'prompts.jsonl'}"]
    run = train("megatron", *settings, *TENSOR, "train.expert_ranks=2")
    printed = capsys.readouterr()
    assert "Megatron Core 0." in printed.out
    assert "warning" not in printed.err
    assert [(line["step"], line["n"]) for line in run.evals()] == [(0, 4), (2, 4)]
    exported = load_reference(run.path / "final")
    resumed = train("megatron", *settings, *FSDP, "run.steps=3")
    assert min(resumed.column("logprob_gap/tokens")) > 100
    assert max(resumed.column("logprob_gap/max")) < 1e-5
    assert largest_gap(exported, resumed.samples(3)[::4]) < 1e-4
    assert_alike(resumed, train("fsdp", *settings, "run.steps=3"), "reward/mean", "loss", "grad_norm", "kl")


@pytest.mark.long
@pytest.mark.parametrize("layout", [(), ("train.tensor_ranks=2", "train.expert_ranks=2")], ids=["one", "two"])
def test_it_learns_in_bf16(tiny_mixture, tmp_path, monkeypatch, device, layout):
    allow_megatron(monkeypatch, device)
    settings = [MEGATRON, f"model.device={device.type}", "model.precision=bf16", "run.steps=12"]
    settings += [*two_ranks(device), *layout] if layout else []
    run = Finished(milepost.train(write_config(tmp_path, tiny_mixture, PROMPTS), settings))
    rewards = run.column("reward/mean")
    assert run.column("logprob_gap/tokens") == run.column("reply/tokens")
    assert max(run.column("logprob_gap/mean")) < 0.05
    assert rewards[-1] > 2 * rewards[0]


@pytest.mark.long
def test_a_resume_is_exact_and_another_layout_goes_on_alike(train):
    settings = ["model.precision=bf16", "train.optimizer_state=disk", "train.expert_ranks=2", *TENSOR]
    whole = train("whole", *settings, "run.steps=3")
    train("broken", *settings), train("moved", *settings)
    resumed = train("broken", *settings, "run.steps=3")
    assert [resumed.column(name) for name in ("loss", "grad_norm")] == [
        whole.column(name) for name in ("loss", "grad_norm")
    ]
    assert same_weights(resumed, whole)
    moved = train("moved", "model.precision=bf16", *PIPELINE, "run.steps=3")
    assert moved.replies(3) == whole.replies(3)
    assert moved.column("grad_norm")[2] == pytest.approx(whole.column("grad_norm")[2], rel=0.05)


@pytest.mark.long
@pytest.mark.parametrize("transport", ["shared-memory", "p2p", "broadcast", "disk", "disk-delta"])
def test_every_transport_carries_its_weights(train, transport):
    if not transport_is_available(transport):
        pytest.skip("this build of Python lacks it")
    layout = [*PIPELINE, "train.ranks=4", "train.tensor_ranks=2", "train.expert_ranks=2"]
    assert_on_policy(train("run", *layout, f"weights.transport={transport}", "run.steps=3"))


@pytest.mark.long
def test_a_critic_learns_as_with_fsdp_while_the_engine_takes_turns(train):
    settings = ["algorithm.name=ppo", "train.lr=1e-4"]
    run = train("megatron", *settings, *PIPELINE, "rollout.take_turns=true", "train.paused_state=host")
    assert_alike(run, train("fsdp", *settings), "grad_norm", "critic/value", "critic/grad_norm")


@pytest.mark.long
def test_it_distils_as_fsdp_does(train, tmp_path):
    teacher = save_model(tmp_path / "teacher", seed=1)
    settings = ["algorithm.name=distill", f"distill.teacher={teacher}", "distill.over=union", "train.lr=1e-4"]
    assert_alike(train("megatron", *settings, *TENSOR), train("fsdp", *settings), "loss", "grad_norm")


@pytest.mark.long
def test_it_learns_from_demonstrations_as_fsdp_does(train, tmp_path):
    rows = write_lines(tmp_path / "shown.jsonl", [{"prompt": text, "answer": text * 2} for text in PROMPTS])
    config = tmp_path / "sft.toml"
    config.write_text('[algorithm]\nname = "sft"\n[rollout]\nprompts_per_step = 4\n[run]\nsteps = 2')
    settings = [
        f"model.path={save_chat_model(tmp_path / 'model')}",
        "model.precision=fp32",
        f"data.path={rows}",
    ]
    ours, theirs = (
        Finished(milepost.train(config, [*settings, *own, f"run.dir={tmp_path / str(len(own))}"]))
        for own in (PIPELINE, ())
    )
    assert_alike(ours, theirs, "loss", "grad_norm")


@pytest.mark.long
def test_quantised_engines_get_what_fsdp_would_send(train):
    settings = ["rollout.precision=int4", "train.lr=1e-4"]
    run, other = train("megatron", *settings, *TENSOR), train("fsdp", *settings)
    assert_alike(run, other, "logprob_gap/mean", "grad_norm")
    assert min(run.column("logprob_gap/mean")) > 1e-2


@pytest.mark.long
def test_a_lost_stage_restarts_the_run(train, monkeypatch, capsys):
    before_training(monkeypatch, 2, lambda _: rank_processes()[1].kill())
    assert_on_policy(train("run", *PIPELINE, "checkpoint.every=1", "run.steps=3"))
    printed = capsys.readouterr().out
    assert "Resuming after step 1" in printed
    assert "in stages of 1 + 1 layers" in printed


@pytest.mark.long
def test_fp8_without_transformer_engine_is_refused(train, tmp_path):
    model = save_model(tmp_path / "model", head_dim=64, intermediate_size=128)
    with pytest.raises(milepost.InputError, match="needs Hopper GPUs and Transformer Engine"):
        train("run", MEGATRON, "model.precision=fp8", f"model.path={model}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (TENSOR[1:], r'train\.tensor_ranks needs train\.backend = "megatron"'),
        (PIPELINE[1:], r'train\.pipeline_ranks needs train\.backend = "megatron"'),
        (
            [*TENSOR, "train.pipeline_ranks=2"],
            r"pipeline_ranks times train\.tensor_ranks is 4.*multiple of 4",
        ),
        ([*PIPELINE, "train.expert_ranks=2"], r"pipeline_ranks times train\.expert_ranks is 4"),
        ([*PIPELINE, "train.ranks=3", "train.pipeline_ranks=3"], r"has 2 layers\.\n.*these layouts fit"),
        (["train.transformer_engine=false"], "has no effect"),
        ([MEGATRON, "model.precision=fp8"], "whole blocks of 128.*has 64 rows"),
        ([MEGATRON, "lora.rank=4"], "trains no adapter"),
        ([MEGATRON, "train.ranks=2", "train.replicas=2"], r"train\.replicas has no effect"),
        ([MEGATRON, "model.precision=int4"], r'cannot train in "int4"\. Set rollout\.precision'),
    ],
)
def test_what_it_cannot_do_is_refused_before_any_rank_starts(train, tmp_path, settings, message):
    with pytest.raises(milepost.InputError, match=message):
        train("run", *settings)
    assert not (tmp_path / "run/logs").exists()


def test_another_family_is_refused_with_those_that_it_takes(train, tmp_path):
    model = save_model(tmp_path / "model", hidden_act="gelu")
    with pytest.raises(milepost.InputError, match=r'cannot compute model\.path.*glm_moe_dsa\. Use "fsdp"'):
        train("run", MEGATRON, f"model.path={model}")
