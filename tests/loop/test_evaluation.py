"""Each mode of evaluation through a whole run."""

import json
import sys
from pathlib import Path

import pytest

import milepost
from tests.support.faults import kill_an_engine_for_good
from tests.support.runs import REWARDS, Finished, command, same_weights, write_lines

HELD_OUT = [f"new {n}" for n in range(5)]
EVALUATORS = Path(REWARDS).with_name("evaluators.py")


@pytest.fixture
def run(config):
    def run(*overrides, folder="run", **sets):
        data = []
        for name, prompts in sets.items():
            file = write_lines(config.parent / f"{name}.jsonl", [{"prompt": prompt} for prompt in prompts])
            data.append(f"eval.data.{name}={file}")
        settings = ["run.steps=4", f"task.reward={REWARDS}:as_the_prompt_says", *data, *overrides]
        return Finished(milepost.train(config, [*settings, f"run.dir={config.parent / folder}"]))

    return run


def points(run, name):
    return {row["step"]: row for row in run.evals() if row["name"] == name}


def test_shared_evaluation_measures_each_step_and_leaves_training_as_it_was(run):
    sampled = ["eval.every=2", "eval.samples_per_prompt=4", "eval.temperature=1", "eval.pass_reward=0.2"]
    evaluated = run(*sampled, good=[*HELD_OUT, "fail"], bad=["fail"])
    good = points(evaluated, "good")
    assert [(s, row["n"], row["unscored"], row["lag_steps"]) for s, row in good.items()] == [
        (step, 20, 4, 0) for step in (0, 2, 4)
    ]
    assert 0 < good[0]["pass@1"] < good[0]["pass@4"]
    assert good[0]["reward"] + good[0]["reward_stderr"] < good[4]["reward"]
    assert all("the judge is away" in row["skipped"] for row in points(evaluated, "bad").values())
    assert same_weights(evaluated, run(folder="unevaluated"))


def test_a_slow_shared_evaluation_is_skipped_and_an_asynchronous_run_goes_on(run, tmp_path):
    slow = [f"wait for step 1 of {tmp_path / 'run'}"]
    evaluated = run("schedule.max_staleness=2", "eval.every=1", "eval.timeout_s=8", quick=HELD_OUT, slow=slow)
    assert ["skipped" in row for row in points(evaluated, "slow").values()] == [True] + [False] * 4
    assert "eval.timeout_s" in points(evaluated, "slow")[0]["skipped"]
    assert [row["n"] for row in points(evaluated, "quick").values()] == [5] * 5


def test_extending_a_run_keeps_its_last_point_and_warns_of_another_yardstick(run, capsys):
    run("run.steps=2", good=HELD_OUT)
    assert "compare" not in capsys.readouterr().err
    assert list(points(run("eval.temperature=1", good=HELD_OUT), "good")) == [0, 2, 4]
    assert "since eval.temperature changed" in capsys.readouterr().err


def test_a_mistyped_script_is_refused_before_training(run):
    with pytest.raises(milepost.InputError, match=r"no file .*evall\.py"):
        run("eval.mode=external", 'eval.command=["sh", "./evall.py", "{folder}"]')


def test_a_slow_dedicated_evaluation_overlaps_training_and_measures_its_own_step(run, device, tmp_path):
    settings = ["eval.every=2", f"model.device={device.type}"]
    slow = [f"wait for step 4 of {tmp_path / 'run'}"]
    dedicated = run(*settings, "eval.mode=dedicated", slow=slow, good=HELD_OUT, bad=["fail"])
    shared = run(*settings, folder="shared", good=HELD_OUT)
    rows = points(dedicated, "good")
    assert {step: row["lag_steps"] for step, row in rows.items()} == {0: 4, 2: 2, 4: 0}
    assert [row | {"lag_steps": 0} for row in rows.values()] == shared.evals()
    assert len({row["reward"] for row in rows.values()}) > 1
    assert all("skipped" in row for row in points(dedicated, "bad").values())
    assert not (dedicated.path / "snapshots").exists()


def test_dedicated_engines_that_are_gone_for_good_skip_their_points(run, monkeypatch):
    kill_an_engine_for_good(monkeypatch, 1)
    rows = points(run("eval.every=2", "eval.mode=dedicated", good=HELD_OUT), "good")
    assert all("fell off the bus" in rows[step]["skipped"] for step in (2, 4))


def test_a_slow_external_function_gets_each_steps_weights(run):
    evaluated = run("eval.mode=external", "eval.every=2", f"eval.function={EVALUATORS}:norm_after_step_4")
    rows = points(evaluated, "norm")
    assert {step: row["lag_steps"] for step, row in rows.items()} == {0: 4, 2: 2, 4: 0}
    for step, twin in [(4, evaluated), (2, run("run.steps=2", folder="shorter"))]:
        assert rows[step]["reward"] == pytest.approx(
            twin.weights()["model.norm.weight"].sum().item(), abs=1e-4
        )
    assert abs(rows[2]["reward"] - rows[4]["reward"]) > 1e-3
    assert not (evaluated.path / "snapshots").exists()


def test_an_external_command_that_fails_or_hangs_skips_those_points_alone(run):
    program = json.dumps([sys.executable, str(EVALUATORS), "{folder}"])
    evaluated = run("eval.mode=external", "eval.every=2", "eval.timeout_s=5", f"eval.command={program}")
    rows = points(evaluated, "external")
    assert "the benchmark is broken" in rows[0]["skipped"]
    assert "eval.timeout_s" in rows[2]["skipped"]
    assert rows[4]["reward"] == 0.25
    assert evaluated.column("step") == [1, 2, 3, 4]


def test_the_eval_command_gives_a_trained_models_last_point(run):
    trained = run(good=HELD_OUT, other=HELD_OUT[:2])
    result = command("eval", trained.path / "config.toml", f"model.path={trained.path / 'final'}")
    assert result.returncode == 0, result.stderr
    rows = [json.loads(line) | {"step": 4, "lag_steps": 0} for line in result.stdout.splitlines()]
    assert rows == trained.evals()[-2:]
    assert f"Measuring {trained.path / 'final'}\nheld-out good" in result.stderr
