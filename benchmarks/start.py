"""From typing `milepost train` to the first reply of `step`: with no kernel compiled yet, and once more."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.compare import describe_machine
from benchmarks.workloads import SMOLLM2, STEP_CONFIG, write_step_workload

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokenizer", default=SMOLLM2, help="a hub name or folder")
arguments = parser.parse_args()


def first_reply_s(run):
    """The reply has all its 256 tokens, so the first token came about a second sooner."""
    sign, reward = run.with_suffix(".replied"), STEP_CONFIG.with_name("workloads.py")
    command = [sys.executable, "-m", "milepost", "train", STEP_CONFIG, *overrides, f"run.dir={run}"]
    environment = os.environ | {"FIRST_REPLY": str(sign), "TRITON_CACHE_DIR": str(folder / "kernels")}
    began = time.perf_counter()
    with subprocess.Popen([*command, f"task.reward={reward}:announcing_reward"], env=environment) as process:
        while not sign.exists():
            if process.poll() is not None:
                sys.exit("The run ended without a reply")
            time.sleep(0.01)
        seconds = time.perf_counter() - began
        process.kill()
    return seconds


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    overrides = write_step_workload(folder, arguments.tokenizer, prompts=512)
    first_s, second_s = (first_reply_s(folder / name) for name in ("first", "second"))
    print("", describe_machine(folder / "second"), sep="\n")
    print(
        f"The first reply came after {first_s:.1f} s at the first start, and {second_s:.1f} s at the second"
    )
