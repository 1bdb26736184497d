"""The quick start on a CPU: SmolLM2-135M-Instruct, 8 prompts x 8 samples, 16 new tokens."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.compare import compare

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=6, help="for both, since replies shorten as a run goes on")
arguments = parser.parse_args()

# Which of TRL's precisions is faster depends on the processor, so both run.
peers = {
    "TRL in bf16, its default": ["--sequences-per-microbatch=64", "--bf16"],
    "TRL in fp32": ["--sequences-per-microbatch=64", "--no-bf16"],
}
with tempfile.TemporaryDirectory() as scratch:
    config = Path(__file__).parents[1] / "examples/quickstart.toml"
    compare(
        config, ["model.device=cpu", f"run.steps={arguments.steps}"], Path(scratch), arguments.steps, peers
    )
