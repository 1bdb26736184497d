"""`milepost plan` against the peak memory of three runs with random weights, each in a process of its own."""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch

from benchmarks.compare import describe_machine, train_here
from benchmarks.workloads import (
    QWEN3_0_6B,
    QWEN3_8B,
    QWEN3_30B_A3B,
    SMOLLM2,
    STEP_CONFIG,
    write_step_workload,
)
from milepost.config import load_runs
from milepost.planning import Machines, Planner

TOLERANCE = 0.15
RUNS = {
    "Qwen3-0.6B": (QWEN3_0_6B, []),
    "Qwen3-30B-A3B's first 3 layers": (QWEN3_30B_A3B | {"num_hidden_layers": 3}, []),
    "Qwen3-8B, taking turns": (QWEN3_8B, ["train.optimizer_state=host", "rollout.take_turns=true"]),
}
"""They fit an 80 GB GPU, with 125 GiB of host memory."""
TINY = {"vocab_size": 49152, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "moe_intermediate_size": 16}
ON_A_CPU = ["model.device=cpu", "rollout.prompts_per_step=4", "rollout.max_new_tokens=8"]


def plan_and_run(overrides):
    """Returns both peaks, without what PyTorch does not count: its own libraries and CUDA's context."""
    configs = load_runs(STEP_CONFIG, overrides)
    forecast = Planner(configs).forecast(Machines.of(configs[""].model))
    (device,), resident = forecast.devices.values(), psutil.Process().memory_info().rss
    train_here(*overrides)
    if forecast.machines.gpus:
        return device.peak.total - device.peak.other, torch.cuda.max_memory_reserved()
    return device.peak.total - device.peak.other, 1024 * resource.getrusage(
        resource.RUSAGE_SELF
    ).ru_maxrss - resident


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=SMOLLM2, help="a hub name or folder")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny shapes and no verdict")
    arguments, lines, errors = parser.parse_args(), [], []
    for name, (shape, settings) in RUNS.items():
        if arguments.rehearse:
            shape, settings = {key: TINY.get(key, size) for key, size in shape.items()}, settings + ON_A_CPU
        with tempfile.TemporaryDirectory() as scratch:
            overrides = write_step_workload(Path(scratch), arguments.tokenizer, prompts=64, shape=shape)
            overrides += [f"run.dir={scratch}/run", "run.steps=2", *settings]
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                planned, measured = process.submit(plan_and_run, overrides).result()
            machine = describe_machine(Path(scratch, "run"))
        errors.append(planned / measured - 1)
        lines.append(
            f"{name}: planned {planned / 2**30:.2f} GiB, measured {measured / 2**30:.2f}, {errors[-1]:+.0%}"
        )
    print("", machine, *lines, sep="\n")
    if not arguments.rehearse and max(map(abs, errors)) > TOLERANCE:
        sys.exit(f"A plan is off by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
