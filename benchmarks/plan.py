"""`milepost plan` against the peak memory of two runs with random weights, each in a process of its own."""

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
from benchmarks.workloads import QWEN3_0_6B, QWEN3_30B_A3B, SMOLLM2, STEP_CONFIG, write_step_workload
from milepost.config import load_runs
from milepost.planning import Machines, Planner

TOLERANCE = 0.15
SHAPES = {
    "Qwen3-0.6B": QWEN3_0_6B,
    "Qwen3-30B-A3B's first 3 layers": QWEN3_30B_A3B | {"num_hidden_layers": 3},
}
"""They fit an 80 GB GPU. `benchmarks.large` checks the plan of a run that takes turns."""
TINY = {"vocab_size": 49152, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "moe_intermediate_size": 16}
ON_A_CPU = ["model.device=cpu", "rollout.prompts_per_step=4", "rollout.max_new_tokens=8"]


def planned_bytes(overrides):
    """The peak, without what PyTorch does not count: its own libraries and CUDA's context."""
    configs = load_runs(STEP_CONFIG, overrides)
    (device,) = Planner(configs).forecast(Machines.of(configs[""].model)).devices.values()
    return device.peak.total - device.peak.other


def describe_plan(planned, measured):
    return (
        f"planned {planned / 2**30:.2f} GiB, measured {measured / 2**30:.2f}, {planned / measured - 1:+.0%}"
    )


def check_plan(planned, measured):
    if abs(planned / measured - 1) > TOLERANCE:
        sys.exit(f"A plan is off by more than {TOLERANCE:.0%}")


def plan_and_run(overrides):
    planned, resident = planned_bytes(overrides), psutil.Process().memory_info().rss
    train_here(*overrides)
    if torch.cuda.is_initialized():
        return planned, torch.cuda.max_memory_reserved()
    return planned, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - resident


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=SMOLLM2, help="a hub name or folder")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny shapes and no verdict")
    arguments, peaks = parser.parse_args(), {}
    for name, shape in SHAPES.items():
        if arguments.rehearse:
            shape = {key: TINY.get(key, size) for key, size in shape.items()}
        with tempfile.TemporaryDirectory() as scratch:
            overrides = write_step_workload(Path(scratch), arguments.tokenizer, prompts=64, shape=shape)
            overrides += [f"run.dir={scratch}/run", "run.steps=2", *ON_A_CPU * arguments.rehearse]
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peaks[name] = process.submit(plan_and_run, overrides).result()
            machine = describe_machine(Path(scratch, "run"))
    print("", machine, *(f"{name}: {describe_plan(*pair)}" for name, pair in peaks.items()), sep="\n")
    if not arguments.rehearse:
        for pair in peaks.values():
            check_plan(*pair)


if __name__ == "__main__":
    main()
