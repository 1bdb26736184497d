"""The engine alone: Qwen3-8B's shape, 256 unrelated requests, 1,024 + 1,024 tokens. It needs 100 GB."""

import argparse
import asyncio
import sys
import time

import numpy as np
import torch

from benchmarks.compare import describe_device
from benchmarks.floors import describe_floor, rollout_floor
from benchmarks.workloads import QWEN3_8B, random_decoder
from milepost.config import RolloutConfig
from milepost.engines import Request, Sampling
from milepost.engines.native import NativeEngine
from milepost.models import NOTHING_MORE
from milepost.trace import Span, Trace
from milepost.trainers.packing import pack
from milepost.trainers.scoring import score_traces

CHECKED_REQUESTS, CHECKED_TOKENS_AT_ONCE = 16, 8192

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--requests", type=int, default=256)
parser.add_argument("--prompt-tokens", type=int, default=1024)
parser.add_argument("--new-tokens", type=int, default=1024)
arguments = parser.parse_args()
device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
rng = np.random.default_rng(0)


def generate(count, new_tokens):
    prompts = rng.integers(0, QWEN3_8B["vocab_size"], (count, arguments.prompt_tokens), dtype=np.int32)

    async def all_at_once():
        requests = (Request(str(n), prompt, n, Sampling(new_tokens)) for n, prompt in enumerate(prompts))
        replies.extend(await asyncio.gather(*map(engine.generate, requests)))

    replies = []
    asyncio.run(all_at_once())
    return [
        Trace((Span(r.tokens, Span(prompt), r.sampled),)) for prompt, r in zip(prompts, replies, strict=True)
    ]


began = time.perf_counter()
model = random_decoder(QWEN3_8B, arguments.prompt_tokens + arguments.new_tokens, torch.bfloat16, device)
engine = NativeEngine(model, RolloutConfig(max_running_requests=arguments.requests), str)
generate(min(arguments.requests, 16), 4)
ready = time.perf_counter()
traces = generate(arguments.requests, arguments.new_tokens)
seconds = time.perf_counter() - ready

checked = traces[:: max(1, len(traces) // CHECKED_REQUESTS)]
trained = score_traces(model, checked, pack(checked, CHECKED_TOKENS_AT_ONCE), NOTHING_MORE, False).logprobs
drawn = np.concatenate([trace.leaves[0].sampled.logprobs for trace in checked])
gap, tokens = abs(trained.numpy() - drawn).max(), sum(trace.sampled_tokens for trace in traces)
floor_s = rollout_floor(QWEN3_8B, arguments.requests, 1, arguments.prompt_tokens, arguments.new_tokens)
print(
    describe_device(device, model.dtype),
    f"{tokens:,} tokens in {seconds:.2f} s, with prefill; start-up {ready - began:.1f} s",
    describe_floor(seconds, floor_s),
    f"Against the trainer's forward pass, the gap is {gap} over {len(drawn):,} tokens",
    sep="\n",
)
sys.exit("This timing is not of the exact path" if gap else 0)
