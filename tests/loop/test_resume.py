"""Whole runs that stop and go on."""

import asyncio
import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import milepost
from milepost.checkpoints import checkpointer
from milepost.engines.fleet import Fleet
from milepost.engines.native import NativeEngine
from milepost.schedule.lengths import ReplyLengths
from milepost.trainers import DeviceTrainer
from tests.support.faults import before_training, signal_during_step
from tests.support.runs import Finished, command, same_weights, write_lines

RECIPE = ["run.steps=6", "train.warmup_steps=4", "algorithm.kl_coef=0.1"]


def checkpoints(config):
    return sorted(path.name for path in (config.parent / "run/checkpoints").iterdir())


def assert_same_run(run, unbroken):
    assert run.untimed_metrics() == unbroken.untimed_metrics()
    assert all(run.samples(step) == unbroken.samples(step) for step in unbroken.column("step"))
    assert same_weights(run, unbroken)


def run_elsewhere(config, overrides):
    return Finished(milepost.train(config, [*overrides, f"run.dir={config.parent / 'unbroken'}"]))


@pytest.mark.parametrize(
    ("number", "error", "precision"),
    [(signal.SIGINT, KeyboardInterrupt, "fp32"), (signal.SIGTERM, milepost.RunError, "bf16")],
)
def test_a_signal_saves_and_stops_and_the_same_call_resumes_bit_for_bit(
    config, device, monkeypatch, number, error, precision
):
    recipe = [*RECIPE, f"model.precision={precision}", f"model.device={device.type}"]
    unbroken, handler = run_elsewhere(config, recipe), signal.getsignal(number)
    signal_during_step(monkeypatch, 3, number)
    with pytest.raises(error):
        milepost.train(config, recipe)
    assert checkpoints(config) == ["step-000003"]
    assert signal.getsignal(number) is handler
    assert_same_run(Finished(milepost.train(config, recipe)), unbroken)


def test_a_signal_in_the_middle_of_a_rollout_leaves_no_trace(config, monkeypatch):
    recipe = [*RECIPE, "rollout.kv_cache_tokens=400", "rollout.max_new_tokens=30", "run.steps=3"]
    recipe += [f"rollout.stop_token_ids={list(range(200, 215))}", "checkpoint.every=1", "checkpoint.keep=3"]
    unbroken, replies, add = run_elsewhere(config, recipe), itertools.count(), ReplyLengths.add

    def add_and_signal(lengths, tokens):
        add(lengths, tokens)
        if next(replies) == 32 + 20:
            os.kill(os.getpid(), signal.SIGHUP)

    monkeypatch.setattr(ReplyLengths, "add", add_and_signal)
    with pytest.raises(milepost.RunError, match="SIGHUP"):
        milepost.train(config, [*recipe, "checkpoint.every=9"])
    assert checkpoints(config) == ["step-000001"]
    manifests = (
        run / "checkpoints/step-000001/manifest.json" for run in (config.parent / "run", unbroken.path)
    )
    ours, theirs = (json.loads(manifest.read_text())["parts"] for manifest in manifests)
    assert ours == theirs
    assert_same_run(Finished(milepost.train(config, recipe)), unbroken)


def test_a_signal_between_taking_a_batch_and_training_on_it_loses_no_prompt(config, monkeypatch):
    unbroken, batches = run_elsewhere(config, RECIPE), itertools.count(1)

    async def release_weights(_):
        if next(batches) == 3:
            os.kill(os.getpid(), signal.SIGTERM)
            await asyncio.Event().wait()

    monkeypatch.setattr(Fleet, "release_weights", release_weights)
    with pytest.raises(milepost.RunError, match="SIGTERM"):
        milepost.train(config, [*RECIPE, "checkpoint.every=9"])
    assert checkpoints(config) == ["step-000002"]
    assert_same_run(Finished(milepost.train(config, RECIPE)), unbroken)


def test_a_signal_during_the_save_after_a_failure_loses_neither(config, monkeypatch):
    def fail(*_):
        raise LookupError("the original error")

    monkeypatch.setattr(
        DeviceTrainer, "can_copy_state", lambda _: os.kill(os.getpid(), signal.SIGTERM) or True
    )
    before_training(monkeypatch, 2, lambda _: monkeypatch.setattr(NativeEngine, "update_weights", fail))
    with pytest.raises(LookupError):
        milepost.train(config, RECIPE)
    assert checkpoints(config) == ["step-000002"]


def test_a_run_outlives_the_reader_of_its_output(config):
    arguments = [sys.executable, "-m", "milepost", "train", config]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert (config.parent / "run/final").exists()


def test_a_copied_runs_config_resumes_the_copy(config, tmp_path):
    original = milepost.train(config)
    copy = shutil.copytree(original, tmp_path / "copy")
    milepost.train(copy / "config.toml", ["run.steps=3"])
    assert [len(Finished(run).metrics) for run in (original, copy)] == [2, 3]


def test_a_finished_run_is_left_alone_until_its_steps_are_raised(config, capsys):
    first = Finished(milepost.train(config, [*RECIPE, "run.steps=3"]))
    weights = first.weights()
    assert Finished(milepost.train(config, [*RECIPE, "run.steps=3"])).metrics == first.metrics
    assert "has done its 3 steps" in capsys.readouterr().out

    run = Finished(milepost.train(config, RECIPE))
    assert_same_run(run, run_elsewhere(config, RECIPE))
    torch.testing.assert_close(
        load_file(run.path / "final-step-000003/model.safetensors"), weights, rtol=0, atol=0
    )


def test_checkpoints_are_written_so_often_and_so_many_are_kept(config):
    milepost.train(config, ["run.steps=7", "checkpoint.every=2", "checkpoint.keep=3"])
    assert checkpoints(config) == ["step-000004", "step-000006", "step-000007"]
    assert not (run_elsewhere(config, ["checkpoint.keep=0"]).path / "checkpoints").exists()


def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(config, capsys):
    run = milepost.train(config, [*RECIPE, "run.steps=4", "checkpoint.every=2"])
    with (run / "checkpoints/step-000004/model.safetensors").open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"rot")
    assert_same_run(Finished(milepost.train(config, RECIPE)), run_elsewhere(config, RECIPE))
    assert "step 2 is used" in capsys.readouterr().err


def test_a_full_disk_leaves_the_earlier_checkpoint_usable(config, monkeypatch, capsys):
    write = checkpointer.write_checkpoint

    def write_until_full(folder, run, *rest):
        write(folder, run, *rest)
        if run.step > 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    recipe = [*RECIPE, "checkpoint.every=2", "checkpoint.keep=1"]
    with monkeypatch.context() as patch:
        patch.setattr(checkpointer, "write_checkpoint", write_until_full)
        signal_during_step(patch, 5, signal.SIGTERM)
        with pytest.raises(milepost.RunError):
            milepost.train(config, recipe)
    printed = capsys.readouterr()
    assert "No space left" in printed.err
    assert "Step 2 is saved" in printed.out
    assert_same_run(Finished(milepost.train(config, recipe)), run_elsewhere(config, recipe))
    assert checkpoints(config) == ["step-000006"]


def test_a_resume_with_other_settings_or_data_is_refused_with_the_difference(config):
    run = milepost.train(config)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with pytest.raises(milepost.InputError, match=r"(?s)run.seed.*train.lr"):
        milepost.train(config, ["run.steps=4", "train.lr=0.5", "run.seed=7"])
    write_lines(config.parent / "prompts.jsonl", [{"prompt": f"other {n}"} for n in range(24)])
    with pytest.raises(milepost.InputError, match=r"data\.path.*content differs"):
        milepost.train(config, ["run.steps=4"])
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_export_writes_the_model_that_a_step_had(config, tmp_path):
    run = milepost.train(config, ["run.steps=3", "checkpoint.every=2", "model.precision=bf16"])
    (tmp_path / "out").mkdir()
    inode = (tmp_path / "out").stat().st_ino
    result = command("export", run, tmp_path / "out", "--step", 2)
    assert (result.returncode, result.stderr) == (0, "")
    assert (tmp_path / "out").stat().st_ino == inode
    expected = run_elsewhere(config, ["model.precision=bf16"]).weights()
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), expected, rtol=0, atol=0)
