"""Whole runs through the public entry points."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import tomli_w
import torch
from safetensors.torch import load_file

REPOSITORY = Path(__file__).parents[2]
REWARDS = Path(__file__).with_name("rewards.py")
PROMPTS = ("one", "two words", "three more words", "4")


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_config(folder, model, prompts):
    write_lines(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    config = {
        "run": {"dir": "run", "steps": 2},
        "model": {"path": str(model), "device": "cpu", "precision": "fp32"},
        "data": {"path": "prompts.jsonl"},
        "task": {"reward": f"{REWARDS}:letters", "reward_workers": 1},
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": 8, "max_new_tokens": 8},
        "train": {"lr": 1e-2, "warmup_steps": 0},
    }
    (folder / "config.toml").write_text(tomli_w.dumps(config))
    return folder / "config.toml"


def two_ranks(device):
    """On a GPU, they share it."""
    return ["train.ranks=2", *["train.gpus=[0, 0]"] * (device.type == "cuda")]


def same_weights(one, other):
    ours, theirs = one.weights(), other.weights()
    return all(torch.equal(weight, theirs[name]) for name, weight in ours.items())


def wait_for(condition, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout_s} s"
        time.sleep(0.005)
    return value


def public_file(name):
    if "MILEPOST_TEST_DATA" not in os.environ:
        pytest.skip("MILEPOST_TEST_DATA is not set")
    return Path(os.environ["MILEPOST_TEST_DATA"], name)


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "milepost", *map(str, arguments)], capture_output=True, text=True
    )


class Launched:
    """`milepost train` as a process of its own, which the `with` block's end kills."""

    def __init__(self, config, *overrides, folder=None, wrapper=()):
        """`wrapper` is a command that becomes the launcher, as `env` does."""
        self.folder = folder or config.parent / "run"
        self._log = self.folder.with_suffix(".log")
        with self._log.open("wb") as log:
            arguments = [
                *wrapper,
                sys.executable,
                "-m",
                "milepost",
                "train",
                config,
                f"run.dir={self.folder}",
                *overrides,
            ]
            self.process = subprocess.Popen(arguments, stdout=log, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def wait_until(self, condition):
        def holds():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, self.output
            return value

        return wait_for(holds)

    def latest_step(self):
        return max(map(int, re.findall(r"^step (\d+)/", self.output, re.MULTILINE)), default=0)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def engines(self):
        return engines_under(self.process.pid)

    def finish(self):
        assert self.process.wait(300) == 0, self.output
        return Finished(self.folder)


def engines_under(pid):
    return workers_under(pid, "serve_inherited")


def workers_under(pid, entry):
    """Those that a launcher has started at this function, oldest first, without their guards."""
    workers = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            words = process.cmdline()
            if words[1:3] == ["-u", "-c"] and entry in words[3]:
                workers.append(process)
    return sorted(workers, key=lambda process: process.ppid())


def survivors(processes, timeout_s=10):
    def alive():
        running = []
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                running += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        return running

    with suppress(AssertionError):
        wait_for(lambda: not alive(), timeout_s)
    return alive()


class Finished:
    """A run's folder."""

    def __init__(self, path):
        self.path = path
        self.metrics = read_lines(path / "metrics.jsonl")

    def column(self, name):
        return [line[name] for line in self.metrics]

    def untimed_metrics(self):
        return [{key: row[key] for key in row if not key.startswith("time/")} for row in self.metrics]

    def trained_groups(self):
        """In the order of the steps, once for each step that trained it."""
        steps = (self.samples(step) for step in self.column("step"))
        return [group for lines in steps for group in dict.fromkeys(line["group_id"] for line in lines)]

    def samples(self, step=1):
        return read_lines(self.path / f"samples/step-{step:06}.jsonl")

    def replies(self, step=1):
        return [line["tokens"][line["loss_mask"].index(1) :] for line in self.samples(step)]

    def evals(self):
        return read_lines(self.path / "evals.jsonl")

    def diagnoses(self):
        return read_lines(path) if (path := self.path / "diagnoses.jsonl").exists() else []

    def timeline(self, step):
        return read_lines(self.path / f"timeline/step-{step:06}.jsonl")

    def weights(self):
        (file,) = self.path.glob("final/*model.safetensors")
        return load_file(file)

    def assert_exact(self):
        assert set(self.column("logprob_gap/max")) == {0.0}
        assert self.column("logprob_gap/tokens") == self.column("reply/tokens")
        assert sum(norm > 0 for norm in self.column("grad_norm")) > len(self.metrics) / 2
