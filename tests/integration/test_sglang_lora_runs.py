"""Whole runs that train an adapter against real SGLang servers."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM

import milepost
from milepost.checkpoints import export_run
from milepost.observe import Progress
from tests.engines.sglang.test_images import SETTINGS, config_with_images
from tests.integration.test_sglang_runs import assert_on_policy, processes_with
from tests.loop.test_lora import largest_gap
from tests.support.models import MIXTURES, load_reference, save_model
from tests.support.runs import PROMPTS, REPOSITORY, Finished, Launched, command, write_config
from tests.support.sglang_adapters import adapter_server, adapters_on
from tests.support.sglang_servers import (
    ARGS,
    ENVIRONMENT,
    KEY_VARIABLES,
    LAUNCHED,
    ROUTER,
    TWO_RANKS,
    attached_to,
    require_isolation,
    save_mixture,
    shared_model,
)
from tests.support.sighted import save_released
from tests.support.zoo import save_shrunken

pytestmark = pytest.mark.environment("sglang")
LORA = "lora.rank=4"
ATTENTION = 'lora.targets=["q_proj", "k_proj", "v_proj", "o_proj"]'


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    require_isolation()
    for name, value in (ENVIRONMENT | KEY_VARIABLES | TWO_RANKS).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def _no_server_fails(monkeypatch):
    """A run would replace it, and end well."""
    warnings = []
    monkeypatch.setattr(Progress, "warn", lambda _, warning: warnings.append(warning))
    yield
    assert not [warning for warning in warnings if "restarted" in warning or "refused" in warning]


@pytest.fixture
def config(tmp_path):
    return write_config(tmp_path, shared_model(), PROMPTS)


def largest_logprob_gap(run):
    gap = max(gap for gap in run.column("logprob_gap/max") if gap is not None)
    print(f"The largest gap: {gap:.1e}, over {sum(run.column('logprob_gap/tokens'))} tokens")
    return gap


def assert_follows_the_adapter(run, steps):
    """The last step's weights are far enough from the base for a gap to show."""
    assert_on_policy(run, steps)
    assert largest_logprob_gap(run) < 1e-4
    assert run.column("kl")[-1] > 1e-4


def train(config, *settings, steps=3):
    """A small penalty makes the run measure how far it is from the base."""
    return Finished(milepost.train(config, [LORA, "algorithm.kl_coef=1e-3", f"run.steps={steps}", *settings]))


def native_reward(run, step, held_out):
    """Of that step's adapter, summed into the base and evaluated by the native engine."""
    merged = run.path.parent / f"merged-{step}"
    export_run(run.path, merged, step, merge_as=torch.float32)
    settings = [held_out, f"model.path={merged}", f"run.dir={merged}-run", "run.steps=1"]
    return Finished(milepost.train(run.path.parent / "config.toml", settings)).evals()[0]["reward"]


def test_an_attached_server_samples_and_is_evaluated_with_the_adapter_through_a_resume(config, tmp_path):
    real, held_out = adapter_server(), f"eval.data={tmp_path / 'prompts.jsonl'}"
    base = real.checksum()
    train(config, *attached_to(real), held_out, steps=2)
    run = train(config, *attached_to(real), held_out, steps=3)
    assert_follows_the_adapter(run, 3)
    assert (real.checksum(), adapters_on(real), real.is_paused) == (base, [], False)

    export_run(run.path, tmp_path / "adapter", 2)
    resumed = run.samples(3)
    assert largest_gap(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), resumed) < 1e-4
    assert largest_gap(load_reference(real.model), resumed) > 0.1
    assert run.evals()[0]["reward"] != run.evals()[-1]["reward"] == native_reward(run, 3, held_out)


@pytest.mark.long
def test_a_launched_server_that_is_killed_gets_the_current_adapter(config):
    settings = [LORA, "algorithm.kl_coef=1e-3", "run.steps=6", "rollout.top_p=0.9", "rollout.take_turns=true"]
    with Launched(config, *LAUNCHED, *settings, "train.ranks=2") as launched:
        launched.wait_until(lambda: launched.latest_step() >= 2)
        (server,) = processes_with("sglang_on_cpu.py", launched)
        server.kill()
        run = launched.finish()
    assert "engine 0 is being restarted" in launched.output
    assert_follows_the_adapter(run, 6)


@pytest.mark.long
@pytest.mark.parametrize("router", [[], ROUTER], ids=["direct", "smg"])
def test_every_token_of_an_asynchronous_run_has_the_version_that_drew_it(config, tmp_path, router):
    settings = ["schedule.max_staleness=2", "rollout.max_new_tokens=96", "checkpoint.every=1"]
    settings += ["checkpoint.keep=8", f"sglang.router_command={json.dumps(router)}"]
    run = train(config, *attached_to(adapter_server()), *settings, steps=8)
    lines = [line for step in run.column("step") for line in run.samples(step)]
    models, errors, spanning = {0: load_reference(shared_model())}, [], 0
    for step in run.column("step"):
        export_run(run.path, tmp_path / str(step), step)
        models[step] = AutoPeftModelForCausalLM.from_pretrained(tmp_path / str(step))
    for line in lines:
        ids, recorded = (
            torch.tensor(line["tokens"]),
            enumerate(zip(line["versions"], line["logprobs"], strict=True)),
        )
        sampled = [(place, *pair) for place, pair in recorded if line["loss_mask"][place]]
        with torch.no_grad():
            rows = {v: models[v](ids[None]).logits[0].log_softmax(-1) for v in {v for _, v, _ in sampled}}
        errors += [abs(rows[v][place - 1, ids[place]].item() - logprob) for place, v, logprob in sampled]
        spanning += len(rows) > 1
    print(
        f"The largest error: {max(errors):.1e}, over {len(errors)} tokens. {spanning} replies span updates."
    )
    assert max(run.column("staleness/max")) > 0 < spanning
    assert max(errors) < 1e-4


@pytest.mark.long
def test_dedicated_evaluation_uses_the_adapter(config, tmp_path):
    held_out = f"eval.data={tmp_path / 'prompts.jsonl'}"
    run = train(config, *LAUNCHED, held_out, "eval.mode=dedicated")
    assert run.evals()[0]["reward"] != run.evals()[-1]["reward"] == native_reward(run, 3, held_out)


@pytest.mark.long
@pytest.mark.parametrize("option", ["--tp-size=2", "--pp-size=2"])
def test_a_parallel_server_takes_the_adapter(tmp_path, option):
    model = save_model(tmp_path / "model", tie_word_embeddings=False, intermediate_size=128)
    run = train(
        write_config(tmp_path, model, PROMPTS), *LAUNCHED, f"sglang.args={json.dumps([*ARGS, option])}"
    )
    assert_follows_the_adapter(run, 3)


@pytest.mark.long
def test_in_bf16_the_gap_does_not_grow_with_the_adapter(config):
    run = train(config, *LAUNCHED, "model.precision=bf16")
    largest_logprob_gap(run)
    first, _, last = run.column("logprob_gap/mean")
    print(f"The mean gap: {first:.4f} with no adapter, and {last:.4f} at the last step")
    assert last < 2 * first
    assert largest_gap(load_reference(shared_model()), run.samples(3)) > 5 * run.column("logprob_gap/max")[-1]


@pytest.mark.long
@pytest.mark.parametrize("family", MIXTURES)
def test_a_mixture_takes_an_adapter_on_its_attention(tmp_path, family):
    config = write_config(tmp_path, save_mixture(tmp_path / "model", family), PROMPTS)
    run = train(config, *LAUNCHED, ATTENTION)
    assert_follows_the_adapter(run, 3)
    assert max(run.column("routing/disagreement")) < 0.01


@pytest.mark.long
@pytest.mark.parametrize("family", ["gemma3_text", "olmo2", "olmoe", "phi3"])
def test_a_model_on_transformers_modules_takes_an_adapter(tmp_path, family):
    config = write_config(tmp_path, save_shrunken(tmp_path / "model", family), PROMPTS)
    assert_follows_the_adapter(train(config, *LAUNCHED, *[ATTENTION] * (family == "olmoe")), 3)


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_a_model_that_is_shown_images_takes_an_adapter(tmp_path, family):
    config = config_with_images(tmp_path, save_released(tmp_path / "model", family))
    assert_follows_the_adapter(train(config, *LAUNCHED, *SETTINGS), 3)


@pytest.mark.long
def test_the_quick_start_learns_an_adapter(tmp_path):
    settings = [f"run.dir={tmp_path}", "model.precision=fp32", "model.device=cpu", "lora.rank=16"]
    settings += ["train.lr=2e-4", "run.steps=12", "rollout.prompts_per_step=4"]
    result = command("train", REPOSITORY / "examples/quickstart.toml", *LAUNCHED, *settings)
    assert result.returncode == 0, result.stderr
    run = Finished(tmp_path)
    before, after = (line["reward"] for line in run.evals())
    print(result.stdout)
    assert_on_policy(run, 12)
    assert largest_logprob_gap(run) < 1e-3
    assert after > before + 0.2
