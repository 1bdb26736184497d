"""The engine alone: Qwen3-8B's shape, 256 unrelated requests, 1,024 + 1,024 tokens. It needs 100 GB."""

import argparse
import sys
import time

import torch

from benchmarks.compare import describe_device
from benchmarks.floors import describe_floor, rollout_floor
from benchmarks.rollouts import gap_to, generate
from benchmarks.workloads import QWEN3_8B, random_decoder
from milepost.config import RolloutConfig
from milepost.engines.native import NativeEngine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--requests", type=int, default=256)
parser.add_argument("--prompt-tokens", type=int, default=1024)
parser.add_argument("--new-tokens", type=int, default=1024)
arguments = parser.parse_args()
device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")

began = time.perf_counter()
model = random_decoder(QWEN3_8B, arguments.prompt_tokens + arguments.new_tokens, torch.bfloat16, device)
engine = NativeEngine(model, RolloutConfig(max_running_requests=arguments.requests), str)
generate(engine, min(arguments.requests, 16), arguments.prompt_tokens, 4)
ready = time.perf_counter()
traces, seconds = generate(engine, arguments.requests, arguments.prompt_tokens, arguments.new_tokens)

(gap, checked), tokens = gap_to(model, traces), sum(trace.sampled_tokens for trace in traces)
floor_s = rollout_floor(QWEN3_8B, arguments.requests, 1, arguments.prompt_tokens, arguments.new_tokens)
print(
    describe_device(device, model.dtype),
    f"{tokens:,} tokens in {seconds:.2f} s, with prefill; start-up {ready - began:.1f} s",
    describe_floor(seconds, floor_s),
    f"Against the trainer's forward pass, the gap is {gap} over {checked:,} tokens",
    sep="\n",
)
sys.exit("This timing is not of the exact path" if gap else 0)
