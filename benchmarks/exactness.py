"""What exact log-probabilities add to `step`, against the same with the library's own products."""

import argparse
import sys
import tempfile
from pathlib import Path

import milepost
from benchmarks.compare import describe_machine
from benchmarks.pairs import compare_in_pairs
from benchmarks.workloads import SMOLLM2, STEP_CONFIG, write_step_workload

PROMPTS = 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokenizer", default=SMOLLM2, help="a hub name or folder")
parser.add_argument("--pairs", type=int, default=9)
arguments = parser.parse_args()


def step(bench, number):
    groups = bench.sample(bench.examples[number * PROMPTS :][:PROMPTS])
    episodes = [episode for group in groups for episode in group.scored]
    bench.forward_backward(episodes, [episode.score.reward - 0.5 for episode in episodes])
    gap = bench.step()["logprob_gap/max"]
    bench.sync()
    if bench is exact and gap != 0.0:
        sys.exit(f"logprob_gap/max is {gap}, so this timing is not of the exact path")


def workbench(name, *overrides):
    steps = f"run.steps={arguments.pairs + 1}"
    return milepost.Workbench(STEP_CONFIG, [*common, steps, f"run.dir={folder / name}", *overrides])


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    common = write_step_workload(folder, arguments.tokenizer, PROMPTS * (arguments.pairs + 1))
    with workbench("exact") as exact, workbench("inexact", "model.exact_logprobs=false") as inexact:
        compare_in_pairs("exactness", step, exact, inexact, arguments.pairs)
    print(describe_machine(folder / "exact"))
