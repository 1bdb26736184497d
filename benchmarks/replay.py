"""What routing replay adds to the rollout of `experts`, against an engine that copies out no routes."""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import milepost
from benchmarks.compare import describe_machine
from benchmarks.pairs import compare_in_pairs
from benchmarks.workloads import QWEN3_30B_A3B, SMOLLM2, STEP_CONFIG, write_step_workload
from milepost.engines.native.runner import Runner

PROMPTS = 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokenizer", default=SMOLLM2, help="a hub name or folder")
parser.add_argument("--layers", type=int, default=8, help="of 48; `experts` fits about 8 on an H200")
parser.add_argument("--pairs", type=int, default=9)
arguments = parser.parse_args()


def forgetful(runner, *inputs, forward=Runner._forward):
    outputs = forward(runner, *inputs)
    return outputs._replace(routes=None) if runner not in recording else outputs


def roll_out(bench, number):
    groups = bench.sample(bench.examples[number * PROMPTS :][:PROMPTS])
    routes = groups[0].episodes[0].trace.leaves[0].routes
    if (routes is not None and routes.itemsize == 1) != (bench is replaying):
        sys.exit("Only the run with replay should have routes, of one byte for each choice")


with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
    folder, shape = Path(scratch), QWEN3_30B_A3B | {"num_hidden_layers": arguments.layers}
    common = write_step_workload(folder, arguments.tokenizer, PROMPTS * (arguments.pairs + 1), shape=shape)
    common.append("train.freeze_experts=true")  # Which leaves room for both, and rollout as it is.

    def opened(name, *overrides):
        return stack.enter_context(
            milepost.Workbench(STEP_CONFIG, [*common, f"run.dir={folder / name}", *overrides])
        )

    replaying = opened("replaying")
    recording = [replaying._run.fleet._engine._core._runner]
    stack.enter_context(mock.patch.object(Runner, "_forward", forgetful))
    free = opened("free", "train.replay_routing=false")
    compare_in_pairs("replay", roll_out, replaying, free, arguments.pairs)
    print(describe_machine(folder / "free"))
