"""One whole GRPO step on a GPU: Qwen3-0.6B's shape, 32 prompts x 8 samples, 512 + 256 tokens."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.compare import compare, median_of
from benchmarks.floors import describe_floor, step_floor
from benchmarks.workloads import QWEN3_0_6B, SMOLLM2, STEP_CONFIG, write_step_workload

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokenizer", default=SMOLLM2, help="a hub name or folder")
parser.add_argument("--peer-steps", type=int, default=5, help="0 leaves TRL out")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    overrides = write_step_workload(folder, arguments.tokenizer, prompts=512)
    peers = {"TRL": ["--sequences-per-microbatch=16"]}
    compare(STEP_CONFIG, overrides, folder, arguments.peer_steps, peers)
    print(
        describe_floor(median_of(folder / "run", "time/step"), sum(step_floor(QWEN3_0_6B, 32, 8, 512, 256)))
    )
