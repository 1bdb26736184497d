"""Times Milepost and TRL on one config, each in a process of its own."""

import gc
import json
import os
import statistics
import subprocess
import sys
import time
from importlib.metadata import version

import torch

import milepost
from benchmarks.workloads import STEP_CONFIG
from milepost import hardware
from milepost.config import load_config

WARM_UP_STEPS = 1
_PEER = "benchmarks.trl_peer"


def compare(config, overrides, folder, peer_steps, peer_variants):
    """`peer_variants` maps a name to the further arguments of `benchmarks.trl_peer`."""
    run = folder / "run"
    took = run_module("milepost", "train", config, *overrides, f"run.dir={run}")
    metrics = read_metrics(run)
    gap, tokens = max(m["logprob_gap/max"] for m in metrics), sum(m["logprob_gap/tokens"] for m in metrics)
    if gap != 0.0:
        sys.exit(f"logprob_gap/max is {gap}, so this timing is not of the exact path")
    steps = [m["time/step"] for m in metrics]
    parts = ", ".join(
        f"{part} {_steady([m[f'time/{part}'] for m in metrics]):.2f} s" for part in ("rollout", "train")
    )
    lines = [_describe("Milepost", steps, took), f"  {parts}; logprob_gap/max {gap} over {tokens} tokens"]
    if peer_steps:
        print(*lines, sep="\n", flush=True)  # A peer may take long, or fail.

    for name, arguments in peer_variants.items() if peer_steps else ():
        took = run_module(
            _PEER,
            run / "config.toml",
            folder / "peer.json",
            f"--steps={peer_steps}",
            *arguments,
        )
        peer = json.loads((folder / "peer.json").read_text())
        lines += [_describe(name, peer, took), f"  Milepost is {_steady(peer) / _steady(steps):.2f}x as fast"]

    print("", describe_machine(run, peers=["trl"] * bool(peer_steps)), *lines, sep="\n")


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def describe_machine(run, peers=()):
    model = load_config(run / "config.toml").model
    device = hardware.choose_device(model)
    return describe_device(device, hardware.choose_dtype(model, device), peers)


def describe_device(device, dtype, peers=()):
    packages = ("milepost", "torch", "transformers", *peers, *["triton"] * (device.type == "cuda"))
    return f"{hardware.describe(device, dtype)} ({torch.backends.cpu.get_cpu_capability()})\n" + ", ".join(
        f"{package} {version(package)}" for package in packages
    )


def median_of(run, name):
    return _steady([row[name] for row in read_metrics(run)])


def train_here(*overrides):
    """In this process, which then gives its memory back."""
    run = milepost.train(STEP_CONFIG, overrides)
    gc.collect()
    torch.cuda.empty_cache()
    return run


def run_module(module, *arguments):
    # Without this, TRL runs out of memory on an 80 GB GPU. Milepost runs with the default allocator.
    allocator = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"} if module == _PEER else {}
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)], check=True, env=os.environ | allocator
    )
    return time.perf_counter() - began


def _steady(seconds):
    return statistics.median(seconds[WARM_UP_STEPS:])


def _describe(name, seconds, took):
    return (
        f"{name}: {_steady(seconds):.2f} s a step (median of {len(seconds) - WARM_UP_STEPS}); "
        f"first step {seconds[0]:.1f} s; start-up and exit {took - sum(seconds):.1f} s"
    )
