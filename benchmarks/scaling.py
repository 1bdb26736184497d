"""`step` with ten times the samples, and with episodes of 65,536 tokens, against what the arithmetic asks."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
import torch

from benchmarks.compare import describe_machine, read_metrics, train_here
from benchmarks.floors import step_floor
from benchmarks.workloads import QWEN3_0_6B, SMOLLM2, save_random_qwen3, write_random_prompts

SAMPLES, NEW_TOKENS = 8, 256
CACHE_TOKENS = 196_608
"""The same in every run. Left to itself, the cache takes a share of whatever is free."""
RECOMPUTING = "train.recompute_activations=true"
"""The longest episodes need it, so those that they are compared with get it too."""
RUNS = [(32, 512, 2, []), (320, 512, 1, []), (1, 16_128, 2, [RECOMPUTING]), (1, 65_280, 1, [RECOMPUTING])]
"""Prompts, their tokens, steps and overrides. The last step counts. A pair's first warms its second up."""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokenizer", default=SMOLLM2, help="a hub name or folder")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    model, data, lines = Path(scratch, "model"), Path(scratch, "prompts.jsonl"), []
    tokenizer = save_random_qwen3(
        model, arguments.tokenizer, QWEN3_0_6B | {"max_position_embeddings": 65_536}
    )
    for prompts, tokens, steps, overrides in RUNS:
        write_random_prompts(data, tokenizer, prompts * steps, tokens)
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        run = train_here(
            f"model.path={model}", f"data.path={data}", f"run.dir={scratch}/run", f"run.steps={steps}",
            f"rollout.prompts_per_step={prompts}", f"rollout.kv_cache_tokens={CACHE_TOKENS}", *overrides,
        )  # fmt: skip
        row, machine = read_metrics(run)[-1], describe_machine(run)
        if row["logprob_gap/max"] != 0.0 or row["logprob_gap/tokens"] != row["reply/tokens"]:
            sys.exit("This timing is not of the exact path")
        rollout_s, training_s = step_floor(QWEN3_0_6B, prompts, SAMPLES, tokens, NEW_TOKENS)
        lines.append(
            f"{prompts * SAMPLES} episodes of {tokens + NEW_TOKENS:,} tokens: {row['time/step']:.2f} s "
            f"(rollout {row['time/rollout']:.2f}, training {row['time/train']:.2f}), floor "
            f"{rollout_s + training_s:.2f} s ({rollout_s:.2f}, {training_s:.2f}); at most "
            f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB on the GPU; afterwards "
            f"{psutil.Process().memory_info().rss / 2**30:.1f} GiB on the host"
        )
        print(lines[-1], flush=True)
        shutil.rmtree(run)
    print("", machine, *lines, sep="\n")
