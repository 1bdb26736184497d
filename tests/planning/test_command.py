import re
import shlex
import socket
import subprocess

import pytest
from typer.testing import CliRunner

from benchmarks.workloads import QWEN3_8B
from milepost.cli import app
from milepost.models.files import ModelFiles
from tests.support.zoo import save_config

H100 = ("--gpu", "H100")
SGLANG = ("rollout.backend=sglang", *H100)


@pytest.fixture(autouse=True)
def nothing_but_reading(monkeypatch):
    def forbidden(*_, **__):
        pytest.fail("plan opened weights, a process or a connection")

    monkeypatch.setattr(ModelFiles, "weight_files", forbidden)
    monkeypatch.setattr(subprocess.Popen, "__init__", forbidden)
    monkeypatch.setattr(socket.socket, "connect", forbidden)


@pytest.fixture
def plan(config):
    return lambda *arguments: CliRunner().invoke(app, ["plan", str(config), *map(str, arguments)])


@pytest.fixture
def plan_8b(plan, tmp_path):
    model = save_config(tmp_path / "8b", "qwen3", **QWEN3_8B)
    return lambda *arguments: plan(
        f"model.path={model}", "model.device=auto", "model.precision=auto", *arguments
    )


def row(result, label):
    """Of the table of memory, in GiB."""
    cells = re.search(rf"^{re.escape(label)}  +(.*)", result.stdout, re.MULTILINE)[1].split()
    names = ("count", "weights", "gradients", "optimizer", "activations", "KV", "other", "total")
    return {name: 0 if cell == "-" else float(cell) for name, cell in zip(names, cells, strict=True)}


def test_it_measures_the_data_and_leaves_no_trace(plan, config):
    before = set(config.parent.rglob("*"))
    result = plan()
    assert result.exit_code == 0
    # A BOS, "three more words", the template's cue, and the reply.
    assert f"4 prompts x 8 samples = 32 episodes of up to {1 + 16 + 1 + 8} tokens" in result.stdout
    assert "assumed" not in result.stdout
    assert set(config.parent.rglob("*")) == before


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ([], "1,032 tokens are assumed, as model.path has no tokenizer"),
        (
            ["data.path=none.jsonl", "rollout.max_context_tokens=4096"],
            "4,096 tokens are assumed, as none.jsonl",
        ),
        (["data.path=rows.py:make"], "rows.py:make is not called"),
        (["task.agent=agent.py:play"], "episodes of up to 40,960 tokens"),
        (["distill.teacher=http://127.0.0.1:1"], "Served teachers are left out"),
        (
            ['sglang.urls=["http://127.0.0.1:1"]', "rollout.backend=sglang"],
            "1 SGLang server, attached, of 1 GPU",
        ),
    ],
)
def test_it_says_what_it_cannot_know(plan_8b, settings, said):
    assert said in plan_8b("lora.rank=8", *H100, *settings).stdout


def test_advice_can_be_pasted_into_the_command(plan_8b):
    result = plan_8b(*H100)
    assert (result.exit_code, row(result, "trainer + engine")["optimizer"]) == (1, 91.5)
    advice = re.findall(r"^  (\S.*)", result.stdout.partition("It does not fit.")[2], re.MULTILINE)
    assert advice == ["train.optimizer_state=host", "train.ranks=4", "lora.rank=16"]
    assert [plan_8b(*H100, *shlex.split(line)).exit_code for line in advice] == [0, 0, 0]
    assert "train.optimizer_state=disk" in plan_8b(*H100, "--host-gib", 64).stdout
    assert "No change that was tried" in plan_8b("--gpu", 2).stdout


def test_a_paused_trainer_leaves_the_engine_all_but_what_it_sends_from(plan_8b):
    turns = [
        *H100,
        "train.ranks=4",
        "rollout.engines=4",
        "rollout.take_turns=true",
        "train.paused_state=host",
    ]
    sampling = row(plan_8b(*turns), "trainer + engine, sampling")
    assert (sampling["gradients"], sampling["optimizer"]) == (0, 0)
    sending = row(plan_8b(*turns, "weights.transport=p2p"), "trainer + engine, sampling")
    assert sending["weights"] - sampling["weights"] == pytest.approx(8.19e9 * 4 / 4 / 2**30, abs=0.1)


def test_a_cluster_is_packed_with_the_widest_engines_first(plan_8b):
    settings = ["cluster.address=auto", "train.ranks=4", "eval.data=none.jsonl", "eval.mode=dedicated"]
    result = plan_8b(*SGLANG, "--machine-gpus", 6, 'sglang.args=["--tp-size=2", "--dp-size=2"]', *settings)
    assert "4 fsdp ranks on GPU 4, 5 of machine 1 and GPU 4, 5 of machine 2" in result.stdout
    # Each of two replicas is halved, and so are its eight key heads.
    assert [row(result, role)["weights"] for role in ("engine", "evaluation engine")] == [7.6, 7.6]
    tokens = int(re.search(r"caches ([\d,]+)", result.stdout)[1].replace(",", ""))
    assert row(result, "engine")["KV"] == pytest.approx(tokens * 36 * 2 * 8 * 128 * 2 / 4 / 2**30, abs=0.1)


def test_sglang_may_size_its_own_cache(plan_8b):
    engine = row(plan_8b(*SGLANG, "lora.rank=1", 'sglang.args=["--mem-fraction-static=0.5"]'), "engine")
    assert engine["weights"] + engine["KV"] == pytest.approx(79 / 2, abs=0.1)


def test_an_adapter_on_transformers_modules_is_counted_without_weights(plan, tmp_path):
    model = save_config(
        tmp_path / "neox", "gpt_neox", num_hidden_layers=2, hidden_size=64, num_attention_heads=4
    )
    result = plan(f"model.path={model}", "lora.rank=100", 'lora.targets=["dense"]')
    assert f"{2 * 100 * (64 + 64) / 1000}k in an adapter" in result.stdout


def test_a_name_stays_text(plan, tmp_path):
    model = save_config(tmp_path / "[red]\u202e", "qwen3", **QWEN3_8B)
    assert "[red]\\u202e: 8.2B" in plan(f"model.path={model}", "lora.rank=1").stdout


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--gpu", "H1000"], "--gpu is 'H1000'.*GiB.*H100"),
        (["--gpu", "nan"], "--gpu is 'nan'"),
        (["--host-gib", 0], "--host-gib is 0"),
        ([*H100, "--machine-gpus", 0], "--machine-gpus is 0"),
        ([*H100, "--server-gpus", 2], r"--server-gpus .*sglang\.urls"),
        ([*H100, "model.device=cpu"], r"--gpu .*model\.device"),
        (["model.device=cpu", "--machine-gpus", 2], "no effect on a CPU"),
        ([*H100, "train.ranks=16"], r"has 8 GPUs.*cluster\.address"),
        ([*H100, "train.expert_ranks=2", "train.ranks=2"], "has no experts"),
        ([*H100, "rollout.max_context_tokens=100000"], "Lower it to the model's 40960"),
        ([*H100, "distill.teacher=/none"], r"distill\.teacher: cannot use /none"),
        ([*SGLANG, "cluster.address=auto", 'sglang.args=["--tp-size=16"]'], "a machine has 8.*sglang.urls"),
        ([*SGLANG, 'sglang.args=["--mem-fraction-static=most"]'], "--mem-fraction-static one number"),
        (
            [*H100, "train.backend=megatron", "train.ranks=2", "train.pipeline_ranks=2", "train.gpus=[0, 0]"],
            "twice",
        ),
        (["train.rank=2"], r"train\.rank\b"),
        (["train.backend=megatron", "model.device=cpu"], "needs GPUs. Name one with --gpu"),
    ],
)
def test_bad_input_gets_one_message(plan_8b, arguments, complaint):
    result = plan_8b(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.search(complaint, result.stderr)
