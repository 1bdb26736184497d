"""`step` on Qwen3-30B-A3B's layers, as many as fit on one GPU."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.compare import compare
from benchmarks.workloads import QWEN3_30B_A3B, SMOLLM2, STEP_CONFIG, write_step_workload

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokenizer", default=SMOLLM2, help="a hub name or folder")
parser.add_argument("--layers", type=int, default=3, help="of 48; each takes 12 GB, as the embeddings do")
parser.add_argument("--steps", type=int, default=16, help="each samples 65,536 tokens")
parser.add_argument("--peer-steps", type=int, default=3, help="0 leaves TRL out")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    folder, shape = Path(scratch), QWEN3_30B_A3B | {"num_hidden_layers": arguments.layers}
    overrides = write_step_workload(folder, arguments.tokenizer, prompts=512, shape=shape)
    peers = {"TRL": ["--sequences-per-microbatch=16"]}
    compare(STEP_CONFIG, [*overrides, f"run.steps={arguments.steps}"], folder, arguments.peer_steps, peers)
