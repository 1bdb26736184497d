"""`step` on Qwen3-30B-A3B's layers, as many as fit on one GPU, with and without routing replay."""

import argparse
import shutil
import tempfile
from pathlib import Path

from benchmarks.compare import compare, median_of, run_module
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
    overrides.append(f"run.steps={arguments.steps}")
    free = folder / "without-replay"
    run_module("milepost", "train", STEP_CONFIG, *overrides, f"run.dir={free}", "train.replay_routing=false")
    shutil.rmtree(free / "final")
    peers = {"TRL": ["--sequences-per-microbatch=16"]}
    compare(STEP_CONFIG, overrides, folder, arguments.peer_steps, peers)
    replaying_s, free_s = (median_of(run, "time/rollout") for run in (folder / "run", free))
    print(f"Rollout: {replaying_s:.3f} s against {free_s:.3f}, so replay adds {replaying_s / free_s - 1:.1%}")
