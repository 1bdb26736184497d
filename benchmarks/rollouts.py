"""Unrelated requests to an engine by itself, and their check against the trainer's forward pass."""

import asyncio
import time

import numpy as np

from benchmarks.workloads import QWEN3_8B
from milepost.engines import Request, Sampling
from milepost.models import NOTHING_MORE
from milepost.trace import Span, Trace
from milepost.trainers.packing import pack
from milepost.trainers.scoring import score_traces

CHECKED_REQUESTS, CHECKED_TOKENS_AT_ONCE = 16, 8192
_RNG = np.random.default_rng(0)


def generate(engine, count, prompt_tokens, new_tokens):
    """Returns the traces and their seconds. No call repeats a prompt, so the cache never helps."""
    prompts = _RNG.integers(0, QWEN3_8B["vocab_size"], (count, prompt_tokens), dtype=np.int32)

    async def all_at_once():
        requests = (Request(str(n), prompt, n, Sampling(new_tokens)) for n, prompt in enumerate(prompts))
        replies.extend(await asyncio.gather(*map(engine.generate, requests)))

    replies, began = [], time.perf_counter()
    asyncio.run(all_at_once())
    pairs, seconds = zip(prompts, replies, strict=True), time.perf_counter() - began
    return [Trace((Span(reply.tokens, Span(prompt), reply.sampled),)) for prompt, reply in pairs], seconds


def gap_to(model, traces):
    """The largest, and the count of tokens that were checked."""
    checked = traces[:: max(1, len(traces) // CHECKED_REQUESTS)]
    scores = score_traces(model, checked, pack(checked, CHECKED_TOKENS_AT_ONCE), NOTHING_MORE, False)
    drawn = np.concatenate([trace.leaves[0].sampled.logprobs for trace in checked])
    return abs(scores.logprobs.numpy() - drawn).max(), len(drawn)
