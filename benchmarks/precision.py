"""The engine alone in each precision: Qwen3-8B's shape, 64 unrelated requests, 256 + 256 tokens."""

import argparse
import gc
import statistics
import sys

import torch

from benchmarks.compare import describe_device
from benchmarks.rollouts import gap_to, generate
from benchmarks.workloads import QWEN3_8B, random_decoder
from milepost.config import RolloutConfig
from milepost.engines.native import NativeEngine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("formats", nargs="*", default=["fp8", "int4"])
parser.add_argument("--rollouts", type=int, default=3)
parser.add_argument("--requests", type=int, default=64)
parser.add_argument("--tokens", type=int, default=256, help="in a prompt, and in a reply")
arguments = parser.parse_args()
device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def measure(precision):
    """The seconds of each rollout, and the bytes of the engine's layers' matrices."""
    trained = random_decoder(QWEN3_8B, 2 * arguments.tokens, torch.bfloat16, device, precision)
    held = trained.for_engine()
    engine = NativeEngine(held, RolloutConfig(max_running_requests=arguments.requests), str)
    generate(engine, arguments.requests, arguments.tokens, 4)
    work = arguments.requests, arguments.tokens, arguments.tokens
    traces, seconds = zip(*(generate(engine, *work) for _ in range(arguments.rollouts)), strict=True)
    gap, checked = gap_to(trained, traces[-1])
    if gap != 0.0:
        sys.exit(f"In {precision or 'bf16'}, the gap to the trainer's forward pass is {gap}")
    nbytes = sum(weight.nbytes for name, weight in held.named_weights().items() if "_proj." in name)
    return seconds, nbytes, checked


print(describe_device(device, torch.bfloat16))
medians, sizes = [], []
for precision in (None, *arguments.formats):
    seconds, nbytes, checked = measure(precision)
    gc.collect()
    medians.append(statistics.median(seconds))
    sizes.append(nbytes)
    print(
        f"{precision or 'bf16'}: {medians[-1]:.3f} s ({min(seconds):.3f} to {max(seconds):.3f}), "
        f"{medians[0] / medians[-1]:.2f}x bf16's speed; matrices {nbytes / 2**30:.2f} GiB, "
        f"{nbytes / sizes[0]:.1%} of bf16's; gap 0.0 over {checked:,} tokens"
    )
