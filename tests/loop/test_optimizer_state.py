"""Whole runs whose optimizer state is not on the device."""

import gc
import signal
import subprocess
import sys

import pytest

import milepost
from milepost.runtime.disks import disk_under
from tests.loop.test_adapters import write_adapters
from tests.loop.test_resume import assert_same_run, checkpoints, run_elsewhere
from tests.support.faults import before_training
from tests.support.runs import REPOSITORY, Finished, same_weights, two_ranks, write_lines
from tests.support.streaming import open_files_in, use_buckets_of

DISK = "train.optimizer_state=disk"
RECIPE = ["run.steps=5", "model.precision=bf16", "train.warmup_steps=4", "checkpoint.every=2"]


@pytest.fixture(autouse=True)
def needs_a_disk(tmp_path, monkeypatch):
    if disk_under(tmp_path).is_memory:
        pytest.skip("the temporary folder lies in RAM")
    use_buckets_of(monkeypatch, 8192)


def test_state_on_disk_lies_in_the_runs_folder_unless_another_is_given(config, tmp_path, monkeypatch):
    def open_store(*arguments):
        raise LookupError(arguments[-1])

    write_lines(tmp_path / "prompts.jsonl", [{"prompt": "one", "completion": "two"}] * 4)
    monkeypatch.setattr("milepost.trainers.streaming.stores.FileStore", open_store)
    for settings, folder in [([], "run/scratch"), ([f"train.scratch_dir={tmp_path / 'own'}"], "own")]:
        with pytest.raises(LookupError) as caught:
            milepost.train(config, ["algorithm.name=sft", "data.apply_chat_template=false", DISK, *settings])
        assert caught.value.args == (tmp_path / folder,)


@pytest.mark.long
@pytest.mark.parametrize(("write", "moments"), [("scratch", "fp32"), ("checkpoint", "bf16")])
def test_a_run_killed_in_mid_write_resumes_to_an_unbroken_resident_runs_weights(config, write, moments):
    recipe = [*RECIPE, f"train.optimizer_moments={moments}"]
    program = [sys.executable, "-m", "tests.support.killed_in_a_write", write, "3"]
    killed = subprocess.run([*program, "train", config, *recipe, DISK], cwd=REPOSITORY, capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert checkpoints(config) == ["step-000002", *["step-000004.partial"] * (write == "checkpoint")]
    assert not list((config.parent / "run/scratch").iterdir())
    assert_same_run(Finished(milepost.train(config, [*recipe, DISK])), run_elsewhere(config, recipe))


@pytest.mark.long
def test_a_run_with_a_critic_moves_its_state_at_each_resume(config, device, tmp_path, monkeypatch):
    recipe = [*RECIPE, "algorithm.name=ppo", f"model.device={device.type}"]
    unbroken, folder, files = run_elsewhere(config, recipe), tmp_path / "elsewhere", []
    milepost.train(config, [*recipe, "run.steps=2", "train.optimizer_state=host"])
    before_training(monkeypatch, 1, lambda _: files.extend(open_files_in(folder)))
    milepost.train(config, [*recipe, "run.steps=4", DISK, f"train.scratch_dir={folder}"])
    assert len({file.st_ino for file in files}) == 2 * 3
    gc.collect()
    assert not open_files_in(folder)
    assert_same_run(Finished(milepost.train(config, recipe)), unbroken)


@pytest.mark.long
def test_adapters_that_share_a_scratch_folder_end_as_on_the_device(tiny, tmp_path):
    config, recipe = write_adapters(tmp_path, tiny), ["model.precision=bf16"]
    resident = milepost.train(config, [*recipe, f"run.dir={tmp_path / 'resident'}"])
    streamed = milepost.train(config, [*recipe, DISK, f"train.scratch_dir={tmp_path / 'scratch'}"])
    assert (tmp_path / "scratch").exists()
    for name in ("letters", "other"):
        assert same_weights(Finished(streamed / name), Finished(resident / name))


@pytest.mark.long
def test_two_ranks_end_as_on_the_device(config, device):
    recipe = [*RECIPE, *two_ranks(device), f"model.device={device.type}", "run.steps=3"]
    streamed, resident = Finished(milepost.train(config, [*recipe, DISK])), run_elsewhere(config, recipe)
    streamed.assert_exact()
    assert same_weights(streamed, resident)
    assert (config.parent / "run/scratch").exists()
