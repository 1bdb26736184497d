"""Whole runs that train an adapter."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from typer.testing import CliRunner

import milepost
from milepost import InputError
from milepost.checkpoints import export_run
from milepost.cli import app
from milepost.config import load_config
from tests.support.models import largest_gap, load_reference, save_model
from tests.support.runs import PROMPTS, Finished, same_weights, two_ranks, write_config, write_lines

LORA = ("lora.rank=4", "train.warmup_steps=2", "algorithm.kl_coef=0.1")


@pytest.fixture(scope="module")
def three(train):
    return train(*LORA, "run.steps=3", "checkpoint.every=1")


def test_peft_and_a_merged_model_are_what_the_engine_sampled_from(three, tiny, tmp_path):
    three.assert_exact()
    assert three.column("kl")[0] == 0 < three.column("kl")[2]
    export_run(three.path, tmp_path / "adapter", 2)
    merge = ["export", str(three.path), str(tmp_path / "merged"), "--step", "2", "--merge", "fp32"]
    assert CliRunner().invoke(app, merge).exit_code == 0
    lines = three.samples(3)[::4]
    assert largest_gap(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), lines) < 1e-4
    assert largest_gap(load_reference(tmp_path / "merged"), lines) < 1e-4
    assert largest_gap(load_reference(tiny), lines) > 0.1


def test_an_export_equals_the_final_adapter(three, tmp_path):
    export_run(three.path, tmp_path / "out", None)
    ours, theirs = (
        {f.name: f.read_bytes() for f in d.iterdir()} for d in (tmp_path / "out", three.path / "final")
    )
    assert ours == theirs
    assert "config.json" not in ours


def test_a_resume_is_exact(three, train):
    broken = train(*LORA, "run.steps=1")
    resumed = Finished(milepost.train(broken.path / "config.toml", ["run.steps=3"]))
    assert resumed.untimed_metrics() == three.untimed_metrics()
    assert same_weights(resumed, three)


def test_an_adapter_can_neither_change_nor_come_in_mid_run(three, plain):
    with pytest.raises(InputError, match=r"lora\.rank was 4, and is now 8"):
        milepost.train(three.path / "config.toml", ["run.steps=4", "lora.rank=8"])
    with pytest.raises(InputError, match=r"lora\.rank was unset, and is now 16"):
        milepost.train(plain.path / "config.toml", ["run.steps=4", "lora.rank=16"])


def test_sessions_and_evaluations_use_the_adapter(play, train, three, tmp_path):
    play("lora.rank=4", agent="branching").assert_exact()
    held_out = f"eval.data={write_lines(tmp_path / 'held.jsonl', [{'prompt': p} for p in PROMPTS])}"
    before, after = train(*LORA, "run.steps=3", held_out).evals()
    export_run(three.path, tmp_path / "merged", None, merge_as=torch.float32)
    merged = train(f"model.path={tmp_path / 'merged'}", "run.steps=1", held_out).evals()[0]
    assert before["reward"] != after["reward"] == merged["reward"]


def test_merging_needs_an_adapter_and_the_base_that_it_was_trained_on(train, plain, tiny, tmp_path):
    with pytest.raises(InputError, match="no adapter to --merge"):
        export_run(plain.path, tmp_path / "out", None, merge_as=torch.float32)
    base = shutil.copytree(tiny, tmp_path / "base")
    run, warnings = train("lora.rank=2", "run.steps=1", "train.lr=1e-6", f"model.path={base}"), []
    export_run(run.path, tmp_path / "rounded", None, warnings.append, torch.bfloat16)
    assert "of what was learnt" in warnings[0]
    assert json.loads((tmp_path / "rounded/config.json").read_text())["dtype"] == "bfloat16"
    save_model(base, seed=1)
    with pytest.raises(InputError, match="no longer holds the model"):
        export_run(run.path, tmp_path / "out", None, merge_as=torch.float32)
    assert not (tmp_path / "out").exists()


def test_an_adapter_merges_the_same_without_its_checkpoint(train, tiny_mixture, tmp_path):
    run = train(
        "lora.rank=2", 'lora.targets=["v_proj", "experts"]', "run.steps=1", f"model.path={tiny_mixture}"
    ).path
    export_run(run, tmp_path / "0", None, merge_as=torch.float32)
    shutil.rmtree(run / "checkpoints")
    for name, source in (("1", run), ("2", run / "final")):
        with pytest.warns(UserWarning, match="nothing shows that"):
            export_run(source, tmp_path / name, None, merge_as=torch.float32)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in "012"}) == 1


def test_an_adapter_is_not_taken_for_a_model(three, train):
    for path in (three.path, three.path / "final", three.path / "checkpoints/step-000003"):
        with pytest.raises(InputError, match=r"holds an adapter.*--merge"):
            train(f"model.path={path}")


def test_an_adapter_learns_faster_unless_told_otherwise():
    settings = {"model": {"path": "a/b"}, "data": {"path": "a.csv"}, "task": {"reward": "math"}}
    assert load_config(settings).train.lr == 1e-6
    assert load_config(settings | {"lora": {}}).train.lr == 1e-5
    assert load_config(settings | {"lora": {}}, ["train.lr=1e-6"]).train.lr == 1e-6
    with pytest.raises(InputError, match=r"train\.freeze_experts has no effect with \[lora\]"):
        load_config(settings | {"lora": {}}, ["train.freeze_experts=true"])


def test_demonstrations_are_learnt(tiny, tmp_path):
    config = write_config(tmp_path, tiny, PROMPTS)
    write_lines(tmp_path / "prompts.jsonl", [{"prompt": p, "completion": "yes"} for p in PROMPTS])
    settings = ("algorithm.name=sft", "data.apply_chat_template=false", "lora.rank=4")
    run = Finished(milepost.train(config, [*settings, "run.steps=6"]))
    assert run.column("loss")[-1] < 0.7 * run.column("loss")[0]


@pytest.mark.integration
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(["train.ranks=2", "train.expert_ranks=2", "eval.mode=dedicated"], id="ranks"),
        *(
            pytest.param([f"weights.transport={name}"], id=name, marks=pytest.mark.long)
            for name in ("disk", "disk-delta", "broadcast", "p2p")
        ),
    ],
)
def test_processes_get_the_adapter_alone_and_stay_exact(train, tmp_path, device, settings):
    held_out = write_lines(tmp_path / "held.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    settings = [*settings, *two_ranks(device) * ("train.ranks=2" in settings)]
    run = train(
        *(*LORA, *settings, "run.steps=3", "model.precision=bf16", f"model.device={device.type}"),
        *(f"model.path={save_model(tmp_path / 'model', 'glm4_moe')}", f"eval.data={held_out}"),
    )
    run.assert_exact()
    assert run.column("kl")[0] == 0 < run.column("kl")[2]
    before, after = run.evals()
    assert before["reward"] != after["reward"]
    assert all(".lora_" in name for name in run.weights())
