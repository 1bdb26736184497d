import asyncio
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from itertools import count

import numpy as np
import pytest

from milepost.config import load_config
from milepost.errors import InputError, RunError
from milepost.observe import RunFolder
from milepost.trace import Episode, Example, Group, Sampled, Score, Span, Trace, Turn
from tests.checkpoints.folders import begun, contents, killed_after


@pytest.fixture
def config(tmp_path):
    settings = {"model": {"path": "org/name"}, "data": {"path": "a.csv"}, "task": {"reward": "t.py:f"}}
    settings["eval"] = {"data": "b.csv", "every": 1}
    return load_config(settings, [f"run.dir={tmp_path / 'runs' / 'a'}", "run.saved_episodes=3"])


@pytest.fixture
def folder(config):
    with begun(config) as folder:
        yield folder


def read_lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text("utf-8").splitlines()]


def given(tokens, parent=None):
    return Span(np.int32(tokens), parent)


def sampled(parent, logprobs):
    versions = np.full(len(logprobs), 4, np.int32)
    return Span(
        np.full(len(logprobs), 9, np.int32), parent, Sampled(np.float32(logprobs), versions, versions, 1)
    )


def episode(name, *leaves, score=None, text="4"):
    trace = Trace(leaves or (sampled(given([1]), [-1]),))
    return Episode(
        name, Example("row", []), trace, text, "stop", score or Score(1.0), turns=[Turn([{"content": text}])]
    )


def saved_samples(folder, *episodes, advantages=None):
    folder.write_samples(1, [Group("group", episodes)], advantages or {})
    return read_lines(folder.path / "samples" / "step-000001.jsonl")


def test_checking_creates_nothing(config, tmp_path):
    RunFolder(config.run)
    assert not list(tmp_path.iterdir())


def test_the_saved_config_loads_as_the_same_config(config):
    changes = ["eval.data=é.csv", "rollout.stop_strings=['\\']", "data.chat_template_args.day=2024-01-02"]
    config = load_config(config, changes)
    with begun(config) as folder:
        pass
    assert load_config(folder.path / "config.toml") == config
    assert "warmup_steps" in (folder.path / "config.toml").read_text("utf-8")
    assert read_lines(folder.path / "run.json") == [
        {"format_version": 1, "milepost_version": version("milepost")}
    ]


def test_metrics_and_evaluations_are_strict_json_and_readable_at_once(folder):
    folder.write_metrics({"step": 1, "loss": float("nan"), "grad_norm": np.float32("inf")})
    folder.write_metrics({"step": np.int64(2), "loss": 0.5, "grad_norm": None})
    folder.write_eval({"step": 0, "parts": {"format": float("-inf")}})
    assert read_lines(folder.path / "metrics.jsonl") == [
        {"step": 1, "loss": None, "grad_norm": None},
        {"step": 2, "loss": 0.5, "grad_norm": None},
    ]
    assert read_lines(folder.path / "evals.jsonl") == [{"step": 0, "parts": {"format": None}}]


def test_each_path_through_an_episode_is_a_line(folder):
    turn = sampled(given([1, 2]), [-0.5])
    leaves = sampled(given([3], turn), [-0.25]), sampled(turn, [-2, -np.inf])
    branching = episode("e", *leaves, score=Score(1.5, {"format": 1.5}))
    first, second = saved_samples(folder, branching, advantages={"e": [0.75]})
    drawn = {"turn": 0, "advantage": 0.75, "temperature": 1, "restricted": False}
    assert first == {
        "example_id": "row",
        "group_id": "group",
        "episode_id": "e",
        "reward": 1.5,
        "reward_parts": {"format": 1.5},
        "turn_rewards": [],
        "failure": None,
        "advantage": 0.75,
        "finish": "stop",
        "limit": None,
        "continues": [None],
        "branches": 2,
        "step_episodes": 1,
        "text": "4",
        "messages": [{"content": "4"}],
        "spans": [
            {"id": 0, "length": 2},
            {"id": 1, "length": 1, **drawn},
            {"id": 2, "length": 1},
            {"id": 3, "length": 1, **drawn},
        ],
        "tokens": [1, 2, 9, 3, 9],
        "loss_mask": [0, 0, 1, 0, 1],
        "logprobs": [0.0, 0.0, -0.5, 0.0, -0.25],
        "versions": [-1, -1, 4, -1, 4],
    }
    assert second["logprobs"] == [0.0, 0.0, -0.5, -2.0, None]
    assert second["loss_mask"] == [0, 0, 0, 1, 1]


def test_an_unscored_episode_has_no_reward_or_advantage(folder):
    (line,) = saved_samples(folder, episode("e", score=Score(None, failure="timed out")))
    assert (line["reward"], line["advantage"], line["failure"]) == (None, None, "timed out")


def test_logprobs_and_text_read_back_exactly(folder):
    logprobs = np.float32(-np.exp(np.random.default_rng(0).uniform(-40, 4, 1000)))
    text = "é\n\u2028\x85\x1b\ud83d"
    (line,) = saved_samples(folder, episode("e", sampled(given([1]), logprobs), text=text))
    assert line["logprobs"][1:] == logprobs.tolist()
    assert line["text"] == text


def test_saved_episodes_limits_the_samples_across_groups(folder):
    folder.write_samples(12, [Group(name, (episode(f"{name}0"), episode(f"{name}1"))) for name in "ab"], {})
    lines = read_lines(folder.path / "samples" / "step-000012.jsonl")
    assert [line["episode_id"] for line in lines] == ["a0", "a1", "b0"]


def test_saving_no_episodes_writes_no_file(config):
    config = load_config(config, ["run.saved_episodes=0"])
    with begun(config) as folder:
        folder.write_samples(1, [Group("group", (episode("e"),))], {})
    assert not (folder.path / "samples").exists()


def test_the_final_model_appears_only_when_complete(folder):
    with folder.final() as path:
        (path / "weights").write_text("trained")
        assert not (folder.path / "final").exists()
    assert (folder.path / "final" / "weights").read_text() == "trained"


def test_an_interrupted_save_leaves_no_model(folder):
    with pytest.raises(KeyboardInterrupt), folder.final():
        raise KeyboardInterrupt
    assert not list(folder.path.glob("final*"))


def test_a_failed_write_names_the_file(folder):
    (folder.path / "metrics.jsonl").mkdir()
    with pytest.raises(RunError, match=r"Cannot write .*metrics\.jsonl"):
        folder.write_metrics({"step": 1})


@pytest.mark.parametrize(
    "leave_result",
    [
        lambda folder: folder.write_metrics({"step": 1}),
        lambda folder: (folder.path / "final").mkdir(),
        lambda folder: (folder.checkpoints / "step-000001").mkdir(parents=True),
    ],
)
def test_results_that_appeared_since_the_check_are_never_overwritten(config, leave_result):
    checked_earlier = RunFolder(config.run)
    with begun(config) as folder:
        assert not folder.has_results()
        leave_result(folder)
    before = contents(folder.path)
    with checked_earlier, pytest.raises(InputError, match="used by another run"):
        checked_earlier.claim()
    assert contents(folder.path) == before


@pytest.mark.parametrize("name", ["config.toml", "run.json"])
def test_a_users_own_files_are_never_overwritten(config, name):
    checked_earlier = RunFolder(config.run)
    config.run.dir.mkdir(parents=True)
    (config.run.dir / name).write_text("{}")
    with pytest.raises(InputError, match="not a Milepost run's"):
        RunFolder(config.run)
    with pytest.raises(InputError, match="not a Milepost run's"):
        checked_earlier.claim()
    assert contents(config.run.dir) == {config.run.dir / name: b"{}"}


def test_a_folder_of_a_newer_format_is_refused(config):
    config.run.dir.mkdir(parents=True)
    (config.run.dir / "run.json").write_text('{"format_version": 2, "milepost_version": "9.0"}')
    with pytest.raises(InputError, match=r"format version 2.*Upgrade to Milepost 9\.0"):
        RunFolder(config.run)


def test_a_run_that_failed_before_its_first_step_leaves_nothing_in_the_next(config):
    with begun(config) as failed:
        failed.write_eval({"step": 0})
        saved_samples(failed, episode("e"))
    with begun(load_config(config, ["run.seed=1"])) as folder:
        assert folder.read_evals() == []
    assert not list(folder.path.glob("samples/*"))
    assert load_config(folder.path / "config.toml").run.seed == 1


def leave_three_steps(config):
    with begun(load_config(config, ["run.steps=3"])) as folder:
        for step in (1, 2, 3):
            folder.write_samples(step, [], {})
            folder.write_metrics({"step": step, "loss": 0.5})
            (folder.checkpoints / f"step-{step:06}").mkdir(parents=True)
        for step in (0, 2, 1, 3):
            folder.write_eval({"step": step, "name": "a"})
        with folder.final() as path:
            (path / "weights").write_text("trained")
        for leftover in (folder.snapshots / "step-000003", folder.path / "final.partial"):
            leftover.mkdir(parents=True)
        with (folder.path / "metrics.jsonl").open("a") as metrics:
            metrics.write('{"step": 4, "lo')


def assert_rewound_to_step_two(path):
    def names(folder):
        return {entry.name for entry in folder.iterdir()}

    assert [row["step"] for row in read_lines(path / "metrics.jsonl")] == [1, 2]
    assert [row["step"] for row in read_lines(path / "evals.jsonl")] == [0, 1]
    assert read_lines(path / "superseded.jsonl") == [
        {"step": 3, "loss": 0.5},
        {"step": 2, "name": "a"},
        {"step": 3, "name": "a"},
    ]
    assert names(path / "samples") == {"step-000001.jsonl", "step-000002.jsonl"}
    assert names(path / "checkpoints") == {"step-000001", "step-000002", "step-000003.damaged"}
    assert (path / "final-step-000003" / "weights").read_text() == "trained"
    assert not [name for name in names(path) if name in ("final", "snapshots") or "partial" in name]
    assert load_config(path / "config.toml").run.steps == 100


def test_beginning_rewinds_to_the_checkpoint_and_keeps_what_it_cuts(config):
    leave_three_steps(config)
    with begun(config, step=2) as folder:
        assert folder.read_evals() == [{"step": 0, "name": "a"}, {"step": 1, "name": "a"}]
    assert_rewound_to_step_two(folder.path)


def test_a_rewind_that_is_killed_at_any_point_is_finished_by_the_next(config):
    for changes in count():
        leave_three_steps(config)
        with killed_after(changes) as outcome, begun(config, step=2):
            pass
        with begun(config, step=2):
            assert_rewound_to_step_two(config.run.dir)
        shutil.rmtree(config.run.dir)
        if not outcome.killed:
            break
    assert changes > 10


def test_a_claim_that_is_killed_at_any_point_leaves_a_usable_folder(config):
    for changes in count():
        with killed_after(changes) as outcome, begun(config):
            pass
        with begun(config) as folder:
            assert {path.name for path in folder.path.iterdir()} == {"run.json", "run.lock", "config.toml"}
        shutil.rmtree(config.run.dir)
        if not outcome.killed:
            break
    assert changes > 4


def test_an_earlier_final_model_of_the_same_step_is_kept_too(config):
    for _ in range(3):
        with begun(config) as folder, folder.final():
            pass
    names = {path.name for path in folder.path.glob("final*")}
    assert names == {"final", "final-step-000100", "final-step-000100.2"}


def test_a_line_that_is_no_row_is_moved_out_of_the_way(config, folder):
    (folder.path / "evals.jsonl").write_bytes(b'\0\0\n{"step": 0}\n')
    folder.begin(config, 1)
    assert read_lines(folder.path / "evals.jsonl") == [{"step": 0}]
    assert (folder.path / "superseded.jsonl").read_bytes() == b"\0\0\n"


def test_an_existing_run_is_locked_from_the_check_on(config):
    with begun(config):
        pass
    with RunFolder(config.run), pytest.raises(InputError, match="in use"):
        RunFolder(config.run)


def test_a_live_run_holds_its_folder_until_it_is_killed(config):
    checked_earlier = RunFolder(config.run)
    script = (
        "from milepost.config import load_config; from milepost.observe import RunFolder;"
        f"config = load_config({config.model_dump()}); folder = RunFolder(config.run);"
        "folder.claim(); print('started', flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as run:
        assert run.stdout.readline().strip() == b"started"
        with pytest.raises(InputError, match="in use"):
            RunFolder(config.run)
        with pytest.raises(InputError, match="in use"):
            checked_earlier.claim()
        run.kill()
    with begun(config):
        pass


def test_a_file_in_the_way_is_named(config, tmp_path):
    (tmp_path / "runs").touch()
    with pytest.raises(InputError, match="runs is a file"):
        RunFolder(config.run)


def test_a_read_only_place_is_refused(config, tmp_path):
    (tmp_path / "runs").mkdir(mode=0o555)
    if os.access(tmp_path / "runs", os.W_OK):
        pytest.skip("this user may write anywhere")
    with pytest.raises(InputError, match="read-only"):
        RunFolder(config.run)


@pytest.mark.parametrize("turns", [0, 4, 100])
def test_samples_are_the_same_however_far_they_were_prepared(folder, monkeypatch, turns):
    for pause in ("_HEAD_START_S", "_PREPARING_PAUSE_S"):
        monkeypatch.setattr(f"milepost.observe.run_folder.{pause}", 0)
    episodes = tuple(episode(str(n), text=f"reply {n}") for n in range(5))
    advantages = {str(n): [n / 2] for n in range(5)}
    expected = saved_samples(folder, *episodes, advantages=advantages)

    async def prepare():
        task = asyncio.create_task(folder.prepare_samples([Group("group", episodes)]))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()

    asyncio.run(prepare())
    assert saved_samples(folder, *episodes, advantages=advantages) == expected
