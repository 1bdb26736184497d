"""The trainer alone on FSDP2 and on Megatron Core, each in its ranks' processes, at Qwen3-0.6B's shape."""

import argparse
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.compare import WARM_UP_STEPS, describe_device
from benchmarks.workloads import QWEN3_0_6B, SMOLLM2, save_random_qwen3
from milepost.algorithms import policy_loss
from milepost.config import AlgorithmConfig, ModelConfig, TrainConfig
from milepost.models import Pretrained
from milepost.runtime.machine import Machine
from milepost.runtime.workers import Slot
from milepost.trace import Sampled, Span, Trace
from milepost.trainers.backend import RankSettings
from milepost.trainers.sharded import ShardedTrainer

SAMPLES, PROMPT_TOKENS, REPLY_TOKENS = 8, 512, 256
LOSS = partial(policy_loss, AlgorithmConfig(correction="none"))

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokenizer", default=SMOLLM2)
parser.add_argument("--prompts", type=int, default=32)
parser.add_argument("--layers", type=int, default=QWEN3_0_6B["num_hidden_layers"])
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--ranks", type=int, default=1, help="data-parallel, each on a GPU of its own")
arguments = parser.parse_args()
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
draw = partial(np.random.default_rng(0).integers, QWEN3_0_6B["vocab_size"], dtype=np.int32)
zeros = np.zeros(REPLY_TOKENS, np.int32)
traces = [
    Trace(
        (Span(draw(size=REPLY_TOKENS), prompt, Sampled(zeros.astype(np.float32), zeros, zeros, 1.0, None)),)
    )
    for prompt in [Span(draw(size=PROMPT_TOKENS)) for _ in range(arguments.prompts)]
    for _ in range(SAMPLES)
]
trained = len(traces) * REPLY_TOKENS
inputs = {"advantages": torch.linspace(-1, 1, trained), "sampled_logprobs": torch.zeros(trained)}


def measure(backend, folder):
    """Returns the first step's log-probabilities and gradient norm."""
    model, train = ModelConfig(path=str(folder)), TrainConfig(backend=backend, ranks=arguments.ranks)
    settings = RankSettings(
        model, train, arguments.steps, PROMPT_TOKENS + REPLY_TOKENS, torch.bfloat16, False, 0
    )
    slots = [Slot(Machine(), (n,) * (device.type == "cuda")) for n in range(arguments.ranks)]
    shape, results, seconds = Pretrained.of(model).architecture, [], []
    with ShardedTrainer(settings, shape, slots, torch.get_num_threads(), folder) as trainer:
        for _ in range(arguments.steps):
            began = time.perf_counter()
            backward = trainer.forward_backward(traces, LOSS, inputs)
            results.append((backward.scores.logprobs, trainer.step(trained).grad_norm))
            trainer.release_memory()  # Which waits for the update's last kernels.
            seconds.append(time.perf_counter() - began)
    median_s = statistics.median(seconds[WARM_UP_STEPS:])
    print(
        f"{backend}: {median_s:.3f} s a step, or {backward.rows / median_s:,.0f} computed tokens a second "
        f"(median of {arguments.steps - WARM_UP_STEPS})"
    )
    return results[0]


print(describe_device(device, torch.bfloat16))
with tempfile.TemporaryDirectory() as folder:
    save_random_qwen3(folder, arguments.tokenizer, QWEN3_0_6B | {"num_hidden_layers": arguments.layers})
    (ours, our_norm), (theirs, their_norm) = (measure(name, Path(folder)) for name in ("fsdp", "megatron"))
print(
    f"In step 1, log-probabilities differ by {(ours - theirs).abs().mean():.2g} on average, and the "
    f"gradient's norm is {our_norm:.4g} and {their_norm:.4g}"
)
if not abs(our_norm - their_norm) < 0.05 * our_norm:
    sys.exit("These timings are not of the same training")
