"""Training alone, on 8 prompts of 4,096 tokens x 8 samples of 256: prefixes shared against not."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.compare import WARM_UP_STEPS, describe_machine, read_metrics, train_here
from benchmarks.workloads import SMOLLM2, write_step_workload

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokenizer", default=SMOLLM2, help="a hub name or folder")
parser.add_argument("--steps", type=int, default=4)
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    overrides = write_step_workload(Path(scratch), arguments.tokenizer, prompts=64, tokens=4096)
    overrides += [f"run.steps={arguments.steps}", "rollout.prompts_per_step=8"]
    lines, seconds = [], []
    for share in ("true", "false"):
        run = Path(scratch, share)
        train_here(f"run.dir={run}", *overrides, f"train.share_prefixes={share}")
        metrics = read_metrics(run)
        if any(row["logprob_gap/max"] != 0.0 for row in metrics):
            sys.exit("a step has a log-probability gap")
        seconds.append(statistics.median(row["time/train"] for row in metrics[WARM_UP_STEPS:]))
        first, tokens = metrics[0], sum(row["logprob_gap/tokens"] for row in metrics)
        lines.append(
            f"share_prefixes={share}: {seconds[-1]:.2f} s (median of {len(metrics) - WARM_UP_STEPS})\n"
            f"  step 1: {first['train/computed_tokens']} computed, grad_norm {first['grad_norm']:.5g}\n"
            f"  logprob_gap/max 0.0 over {tokens} tokens"
        )
    print("", describe_machine(run), *lines, f"{seconds[1] / seconds[0]:.2f}x as fast", sep="\n")
