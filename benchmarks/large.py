"""`step` at Qwen3-8B's shape, with all parameters trained, on one 80 GB GPU. The host needs 100 GiB."""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.compare import WARM_UP_STEPS, describe_machine, median_of, read_metrics, train_here
from benchmarks.plan import check_plan, describe_plan, planned_bytes
from benchmarks.workloads import QWEN3_8B, SMOLLM2, write_step_workload

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokenizer", default=SMOLLM2, help="a hub name or folder")
parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    overrides = write_step_workload(Path(scratch), arguments.tokenizer, prompts=128, shape=QWEN3_8B)
    overrides += ["run.steps=3", "train.optimizer_state=host", "rollout.take_turns=true"]
    overrides += [f"run.dir={scratch}/run"]
    planned, began = planned_bytes(overrides), time.perf_counter()
    run = train_here(*overrides, *arguments.overrides)
    metrics, took = read_metrics(run), time.perf_counter() - began
    if any(row["logprob_gap/max"] != 0.0 for row in metrics):
        sys.exit("a step has a log-probability gap")
    step, *parts = (median_of(run, f"time/{part}") for part in ("step", "rollout", "train", "update"))
    host_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gpu_bytes = torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()
    print(
        "",
        describe_machine(run),
        f"{step:.2f} s a step (median of {len(metrics) - WARM_UP_STEPS}): "
        + "rollout {:.2f} s, train {:.2f} s, update {:.2f} s".format(*parts),
        f"start-up and export {took - sum(row['time/step'] for row in metrics):.0f} s",
        "the GPU's peak is {:.1f} GiB reserved, and {:.1f} in use".format(*(n / 2**30 for n in gpu_bytes)),
        f"the host's is {host_kib / 2**20:.1f} GiB, with mapped files",
        f"logprob_gap/max 0.0 over {sum(row['logprob_gap/tokens'] for row in metrics):,} tokens",
        sep="\n",
    )
    if not arguments.overrides:  # They may start processes, whose memory this one does not see.
        print(describe_plan(planned, gpu_bytes[0]))
        check_plan(planned, gpu_bytes[0])
