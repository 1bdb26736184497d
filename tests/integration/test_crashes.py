"""The `milepost train` command, ended from outside."""

import random
import signal
import time

import pytest

from tests.support.runs import REWARDS, Launched, command, same_weights, survivors, write_config, write_lines

pytestmark = pytest.mark.integration
STEPS = 60


@pytest.fixture
def config(tiny, tmp_path):
    return write_config(tmp_path, tiny, [f"a common opening, and then {n}" for n in range(4 * STEPS)])


def finish_despite_kills(kills, config, *overrides):
    """Every fifth falls in the start-up, and the others somewhere in a step or a save."""
    rng = random.Random(0)
    for kill, step in enumerate(sorted(rng.sample(range(1, STEPS - 10), kills))):
        with Launched(config, *overrides) as run:
            if kill % 5:
                run.wait_until(lambda run=run, step=step: run.latest_step() >= step)
                time.sleep(rng.uniform(0, 0.15))
            else:
                run.wait_until(run.descendants)
                time.sleep(rng.uniform(0, 0.6))
            assert run.process.poll() is None, run.output
    with Launched(config, *overrides) as run:
        finished = run.finish()
        assert "Resuming after step" in run.output
    return finished


@pytest.mark.parametrize("kills", [2, pytest.param(10, marks=pytest.mark.long)])
def test_a_synchronous_run_that_is_killed_often_ends_as_an_unbroken_one(config, tmp_path, kills):
    held_out = write_lines(tmp_path / "unseen.jsonl", [{"prompt": f"a common opening {n}"} for n in range(5)])
    recipe = [f"run.steps={STEPS}", "checkpoint.every=2", "train.warmup_steps=20", "algorithm.kl_coef=0.05"]
    recipe += [f"eval.data={held_out}", "eval.every=4", f"task.reward={REWARDS}:varied", "train.lr=1e-3"]
    # Fewer slots and less cache than a step wants, so that the schedule's own state matters too.
    recipe += ["rollout.max_running_requests=20", "rollout.kv_cache_tokens=400"]
    with Launched(config, *recipe, folder=tmp_path / "unbroken") as run:
        unbroken = run.finish()
    resumed = finish_despite_kills(kills, config, *recipe)
    unbroken.assert_exact()
    assert same_weights(resumed, unbroken)
    assert resumed.untimed_metrics() == unbroken.untimed_metrics()
    assert resumed.evals() == unbroken.evals()
    assert all(resumed.samples(step) == unbroken.samples(step) for step in range(1, STEPS + 1))


@pytest.mark.long
def test_an_asynchronous_run_killed_ten_times_trains_each_prompt_once(config):
    recipe = [f"run.steps={STEPS}", "checkpoint.every=2", "schedule.max_staleness=2", "train.lr=1e-4"]
    run = finish_despite_kills(10, config, *recipe, f"task.reward={REWARDS}:slow_on_odd_prompts")
    assert sorted(run.trained_groups()) == sorted(f"0/{n}" for n in range(4 * STEPS))
    assert max(run.column("staleness/max")) == 2


@pytest.fixture(scope="module")
def bystander(tiny, tmp_path_factory):
    """Another run with an engine process. Its only reward takes for ever, so it sits still."""
    folder = tmp_path_factory.mktemp("bystander")
    config = write_config(folder, tiny, [f"wait for step 1 of {folder}"])
    settings = [
        f"task.reward={REWARDS}:as_the_prompt_says",
        "task.reward_timeout_s=9999",
        "weights.transport=disk",
    ]
    with Launched(config, *settings) as run:
        run.wait_until(lambda: "Results go to" in run.output)
        yield run


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
@pytest.mark.parametrize("moment", ["start", "step"])
def test_no_child_outlives_its_launcher_and_another_run_is_unharmed(config, bystander, number, moment):
    others = bystander.descendants()
    with Launched(config, "run.steps=9999", "rollout.engines=2", "schedule.max_staleness=1") as run:
        run.wait_until(lambda: len(run.engines()) == 2 and (moment == "start" or run.latest_step() >= 2))
        children = run.descendants()
        if number == signal.SIGKILL:
            run.engines()[0].suspend()
        run.process.send_signal(number)
        assert run.process.wait(60) == (-number if number == signal.SIGKILL else 1)
        assert not survivors(children, timeout_s=10)
        assert "Traceback" not in run.output
        if moment == "step" and number != signal.SIGKILL:
            assert f"Step {run.latest_step()} is saved" in run.output
    assert survivors(others, timeout_s=0) == others


def test_a_second_run_on_a_live_runs_folder_is_refused(bystander):
    result = command("train", bystander.folder / "config.toml")
    assert result.returncode == 2
    assert "in use" in result.stderr
    assert bystander.process.poll() is None
