"""Whole runs in FP8 against real SGLang servers, of which only the compiled products are stood in for."""

import json

import pytest

import milepost
from milepost import hardware
from milepost.checkpoints import export_run
from tests.integration.test_sglang_runs import processes_with
from tests.models.quantisation.test_fp8_checkpoints import save_fp8
from tests.support.models import largest_gap, load_reference
from tests.support.runs import PROMPTS, Finished, Launched, command, write_config
from tests.support.sglang_servers import (
    ARGS,
    ENVIRONMENT,
    LAUNCHED,
    TWO_RANKS,
    require_isolation,
    save_in_blocks,
)

pytestmark = [pytest.mark.environment("sglang"), pytest.mark.long]
IN_BF16 = [*LAUNCHED, "model.precision=bf16", "train.lr=1e-3"]
FOR_ROLLOUT = [*IN_BF16, "rollout.precision=fp8"]


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    require_isolation()
    for name, value in (ENVIRONMENT | TWO_RANKS | {"FP8_AS_ON": "hopper"}).items():
        monkeypatch.setenv(name, value)


def assert_near_policy(run, steps, mean_gap=0.1):
    gaps, tokens = run.column("logprob_gap/mean"), run.column("logprob_gap/tokens")
    print(f"Mean gaps up to {max(gaps):.2g}, over {sum(tokens)} tokens")
    assert run.column("step") == list(range(1, steps + 1))
    assert tokens == run.column("reply/tokens")
    assert max(gaps) < mean_gap
    assert min(run.column("grad_norm")) > 0
    assert not list(run.path.glob("weights/*"))


@pytest.mark.skipif(not hardware.has_bf16("cpu"), reason="the run would be in fp32, which SGLang refuses")
def test_a_mixture_is_trained_end_to_end_from_two_ranks_and_its_server_is_replaced(tmp_path):
    config = write_config(tmp_path, save_in_blocks(tmp_path / "model", "qwen3_moe"), PROMPTS)
    with Launched(config, *IN_BF16, "model.precision=fp8", "train.ranks=2", "run.steps=4") as launched:
        launched.wait_until(lambda: launched.latest_step() >= 1)
        (server,) = processes_with("sglang_on_cpu.py", launched)
        server.kill()
        run = launched.finish()
    assert "updated by broadcast" in launched.output
    assert "engine 0 is being restarted" in launched.output
    assert_near_policy(run, 4)


def test_a_killed_run_resumes_by_deltas_and_clears_what_it_left(tmp_path):
    config = write_config(tmp_path, save_in_blocks(tmp_path / "model"), PROMPTS)
    settings = [*FOR_ROLLOUT, "checkpoint.every=1", "checkpoint.keep=4", "run.steps=4"]
    settings += ["weights.transport=disk-delta", f"sglang.args={json.dumps([*ARGS, '--dp-size=2'])}"]
    with Launched(config, *settings) as launched:
        launched.wait_until(lambda: launched.latest_step() >= 2)
    assert list(tmp_path.glob("run/weights/*/start/config.json"))
    assert_near_policy(run := Finished(milepost.train(config, settings)), 4)

    gaps = []
    for step in (3, 2):
        export_run(run.path, folder := tmp_path / f"step-{step}", step, packed=True)
        gaps.append(largest_gap(load_reference(folder), run.samples(4)[::4]))
    print(f"The largest gap to the export that sampled, and to the one before: {gaps}")
    assert 5 * gaps[0] < gaps[1]


def test_dedicated_evaluation_and_an_evaluation_by_itself_measure_the_packed_model(tmp_path):
    config = write_config(tmp_path, save_in_blocks(tmp_path / "model"), PROMPTS)
    settings = [*FOR_ROLLOUT, f"eval.data={tmp_path / 'prompts.jsonl'}", "eval.every=1"]
    run = Finished(milepost.train(config, [*settings, "eval.mode=dedicated"]))
    assert_near_policy(run, 2)
    result = command("eval", config, *settings, f"model.path={run.path / 'final'}")
    assert result.returncode == 0, result.stderr
    first, _, last = (line["reward"] for line in run.evals())
    assert json.loads(result.stdout)["reward"] == last != first


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3", IN_BF16), ("qwen3", FOR_ROLLOUT), ("olmo2", IN_BF16)],
    ids=["bf16", "fp8", "on transformers' modules"],
)
def test_an_fp8_checkpoint_is_trained(tmp_path, family, settings):
    model = save_fp8(tmp_path / "model", family=family, initializer_range=0.03)
    config = write_config(tmp_path, model, PROMPTS)
    run = Finished(milepost.train(config, settings))
    assert_near_policy(run, 2)
    assert run.column("logprob_gap/mean")[0] < 0.01  # Packing it again has rounded nothing.


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_an_adapter_rolls_out_on_an_fp8_base(tmp_path, family):
    model = save_in_blocks(tmp_path / "model", family)
    settings = [*FOR_ROLLOUT, "lora.rank=4", 'lora.targets=["v_proj", "down_proj"]', "train.lr=1e-2"]
    run = Finished(milepost.train(write_config(tmp_path, model, PROMPTS), [*settings, "run.steps=3"]))
    assert_near_policy(run, 3)
    assert largest_gap(load_reference(model), run.samples(3)) > 3 * run.column("logprob_gap/max")[2]
