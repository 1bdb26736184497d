"""The trainer on real rank processes."""

import os
from pathlib import Path

import torch

from milepost.config import ModelConfig, TrainConfig
from milepost.models import Pretrained
from milepost.models.lora.targets import adapted
from milepost.runtime.machine import Machine
from milepost.runtime.workers import Slot
from milepost.trainers.backend import RankSettings
from milepost.trainers.sharded import ShardedTrainer
from tests.support.models import CPU
from tests.support.runs import workers_under

MEGATRON_ON_CPU = str(Path(__file__).with_name("megatron_on_cpu"))


def sharded_trainer(
    folder,
    logs,
    device=CPU,
    dtype=torch.float32,
    keep_reference=False,
    lora=None,
    precision="auto",
    **settings,
):
    """A context manager. On a GPU all its ranks share that one, over gloo."""
    train = TrainConfig(**{"ranks": 2, "warmup_steps": 0} | settings)
    pretrained = Pretrained(str(folder))
    model = ModelConfig(path=str(folder), device=device.type, precision=precision)
    shape = adapted(pretrained, pretrained.architecture, lora)
    slots = [Slot(Machine(), (0,) if device.type == "cuda" else ())] * train.ranks
    settings = RankSettings(model, train, 100, shape.context_tokens, dtype, keep_reference, 0, lora)
    return ShardedTrainer(settings, shape, slots, torch.get_num_threads(), logs)


def allow_megatron(monkeypatch, device=CPU):
    """For the ranks that are started from now on. On a GPU, they need nothing."""
    if device.type == "cpu":
        monkeypatch.setenv("PYTHONPATH", MEGATRON_ON_CPU, prepend=os.pathsep)


def rank_processes(pid=None):
    return workers_under(pid or os.getpid(), "serve_rank")
