"""The trainer alone: RL loss, both passes and the optimizer; Qwen3-0.6B's shape; 16,384-token sequences."""

import argparse
import asyncio
import gc
import statistics
import sys
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.compare import WARM_UP_STEPS, describe_device
from benchmarks.floors import describe_floor, training_floor
from benchmarks.workloads import QWEN3_0_6B, random_decoder
from milepost.algorithms import Algorithm
from milepost.config import AlgorithmConfig, RolloutConfig, TrainConfig
from milepost.engines.native import NativeEngine
from milepost.hardware import wait_for_stream
from milepost.observe.metrics import training_metrics
from milepost.schedule.learner import Learner
from milepost.trace import Episode, Example, Group, Score, Span, Trace, Turn
from milepost.trainers import DeviceTrainer

SEQUENCES = 4
"""In a step."""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokens", type=int, default=16384)
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--peer-steps", type=int, default=3, help="0 leaves transformers' model out")
arguments = parser.parse_args()
device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
rng = np.random.default_rng(0)
sequences = rng.integers(0, QWEN3_0_6B["vocab_size"], (SEQUENCES, arguments.tokens), dtype=np.int32)


def scored_group(model):
    """All but a sequence's first token are in the loss, with the engine's log-probabilities."""
    engine, episodes = NativeEngine(model, RolloutConfig(max_running_requests=1), str), []
    for name, tokens in enumerate(sequences):
        sampled = asyncio.run(engine.score_as(str(name), tokens, 1)).sampled
        trace = Trace((Span(tokens[1:], Span(tokens[:1]), sampled),))
        episodes.append(
            Episode(str(name), Example("", []), trace, "", "length", Score(rng.random()), turns=[Turn([])])
        )
    return Group("", tuple(episodes))


def measure(name, step, steps):
    """Returns what the first step returned, and the median time of the rest."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    results, seconds = [], []
    for _ in range(steps):
        began = time.perf_counter()
        results.append(step())
        wait_for_stream(device)
        seconds.append(time.perf_counter() - began)
    median_s = statistics.median(seconds[WARM_UP_STEPS:])
    print(
        f"{name}: {sequences.size / median_s:,.0f} tokens a second ({median_s:.3f} s a step, median of "
        f"{steps - WARM_UP_STEPS}); at most {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB reserved"
    )
    return results[0], median_s


def measure_milepost():
    masters = random_decoder(QWEN3_0_6B, arguments.tokens, torch.float32, device)
    group = scored_group(masters.copy(torch.bfloat16))
    trainer = DeviceTrainer(masters, torch.bfloat16, TrainConfig(), arguments.steps)
    learner = Learner(trainer, Algorithm(AlgorithmConfig(), arguments.tokens), 1)
    first, median_s = measure("Milepost", lambda: learner.learn([group]), arguments.steps)
    metrics = training_metrics(0, first)
    print(describe_floor(median_s, training_floor(QWEN3_0_6B, SEQUENCES, 1, 1, arguments.tokens - 1)))
    print(f"Step 1's gap: {metrics['logprob_gap/max']} over {metrics['logprob_gap/tokens']:,} tokens")
    if metrics["logprob_gap/max"] != 0.0 or not metrics["grad_norm"] > 0:
        sys.exit("This timing is not of exact training")


def measure_transformers():
    """Its own cross-entropy, with no fp32 masters. It recomputes its layers to leave room for its logits."""
    with device:
        model = AutoModelForCausalLM.from_config(
            Qwen3Config(**QWEN3_0_6B, use_cache=False), dtype=torch.bfloat16
        )
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-6, fused=True)

    def step():
        for ids in torch.from_numpy(sequences).to(device).long().split(1):
            model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    measure("transformers", step, arguments.peer_steps)


print(describe_device(device, torch.bfloat16))
measure_milepost()
if arguments.peer_steps:
    measure_transformers()
