"""Whole runs through the public entry points."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

REPOSITORY = Path(__file__).parents[2]
REWARDS = Path(__file__).with_name("rewards.py")


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def public_file(name):
    if "MILEPOST_TEST_DATA" not in os.environ:
        pytest.skip("MILEPOST_TEST_DATA is not set")
    return Path(os.environ["MILEPOST_TEST_DATA"], name)


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "milepost", *map(str, arguments)], capture_output=True, text=True
    )


class Finished:
    """A run's folder."""

    def __init__(self, path):
        self.path = path
        self.metrics = read_lines(path / "metrics.jsonl")

    def column(self, name):
        return [line[name] for line in self.metrics]

    def samples(self, step=1):
        return read_lines(self.path / f"samples/step-{step:06}.jsonl")

    def replies(self, step=1):
        return [line["tokens"][line["loss_mask"].index(1) :] for line in self.samples(step)]

    def evals(self):
        return read_lines(self.path / "evals.jsonl")

    def weights(self):
        return load_file(self.path / "final/model.safetensors")

    def assert_exact(self):
        assert set(self.column("logprob_gap/max")) == {0.0}
        assert self.column("logprob_gap/tokens") == self.column("reply/tokens")
        assert sum(norm > 0 for norm in self.column("grad_norm")) > len(self.metrics) / 2
