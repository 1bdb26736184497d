"""Tries `milepost train` on features that do not go together."""

import re

import pytest
from typer.testing import CliRunner

from milepost.cli import app
from milepost.models import Pretrained
from milepost.runtime.machine import Machine
from tests.combinations.covering import with_implied
from tests.combinations.setups import write_config

_SETTING = r"\b[a-z]+\.[a-z_]+\b|\[[a-z]+\]"
_CALLED = {
    "Asynchronous": "schedule.max_staleness",
    "Agents": "task.agent",
    "Experts": "model.path|mixture|moe",
    "Other models": "model.path|this .* model",
    "Images": "model.path|images",
    "Diffusion": "diffusion",
    "LoRA": "lora|an adapter",
    "Several adapters": "adapter",
    "PPO": '"ppo"',
    "SFT": '"sft"',
    "Distillation": "distill",
    "Low precision": "model.precision",
    "Low-precision rollout": "rollout.precision",
    "Engine processes": "rollout.engines",
    "Taking turns": "rollout.take_turns",
    "SGLang": "rollout.backend|SGLang",
    "FSDP2 ranks": "train.ranks",
    "Megatron Core": "train.backend",
    "Dedicated evaluation": "eval.mode",
    "Replay": "rollout.replay",
    "Ray": "cluster",
}
"""How a message may speak of each."""


def assert_refused(features, folder, monkeypatch, *overrides, speaks_of=None):
    """The message must speak of them all, so that no other fault of the config can pass for this one."""
    config = write_config(with_implied(features), folder)
    monkeypatch.setattr(Pretrained, "weights", lambda *_: pytest.fail("Weights were loaded."))
    monkeypatch.setattr(Machine, "launch", lambda *_: pytest.fail("A rank or an engine was started."))
    # Any program will do, where SGLang's is not installed.
    program = ['sglang.command=["false"]'] * ("SGLang" in features)
    result = CliRunner().invoke(app, ["train", str(config), *program, *overrides], catch_exceptions=False)
    assert result.exit_code == 2
    message = result.stderr.partition("error: ")[2].replace(str(config), "")
    assert re.search(_SETTING, message), message
    for feature in speaks_of or features:
        assert re.search(_CALLED[feature], message), message
    assert not (folder / "run").exists()
