"""Peak memory and time of an optimizer update in each placement, each in a process of its own."""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from milepost.config import TrainConfig
from milepost.trainers.placement import make_optimizer

CASES = ["device:fp32", "host:fp32", "disk:fp32", "disk:bf16"]
SHAPE = (1000, 4000)
UPDATES = 5


def peak_bytes(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux counts in KiB.


def measure(case, tensors, device, folder):
    state, moments = case.split(":")
    scratch = folder if state == "disk" else None
    config = TrainConfig(optimizer_state=state, optimizer_moments=moments, scratch_dir=scratch)
    masters = [torch.randn(SHAPE, device=device) for _ in range(tensors)]
    model = [master.bfloat16() for master in masters]
    before, times = peak_bytes(device), []
    optimizer = make_optimizer(masters, config, UPDATES, casts=model)
    for _ in range(UPDATES):
        for total in optimizer.gradients:
            total.normal_()
        start = time.perf_counter()
        optimizer.step(1)
        if state == "device":  # As the trainer does. Streamed masters are cast as they pass.
            torch._foreach_copy_(model, masters)
        model[-1][-1, -1].item()
        times.append(time.perf_counter() - start)
    peak, median = peak_bytes(device), statistics.median(times)
    print(f"{case:12}  {peak / 2**20:10,.0f}  {(peak - before) / 2**20:13,.0f}  {median:10.2f}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--millions", type=int, default=100, help="of parameters")
parser.add_argument("--device", type=torch.device, default="cpu")
parser.add_argument("--scratch-dir", type=Path, default=tempfile.gettempdir())
parser.add_argument("--case", choices=CASES, help="this one alone")
arguments = parser.parse_args()

if arguments.case:
    count = arguments.millions * 10**6 // (SHAPE[0] * SHAPE[1])
    measure(arguments.case, count, arguments.device, arguments.scratch_dir)
else:
    print("Beyond: what the peak adds to that of a process with 6 bytes a parameter and no optimizer.")
    print("case          peak (MiB)  beyond (MiB)  update (s)", flush=True)
    for case in CASES:
        subprocess.run(
            [sys.executable, "-m", "benchmarks.optimizer", *sys.argv[1:], "--case", case], check=True
        )
