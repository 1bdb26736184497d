"""`step` in 4 turns of 64 tokens, with a log-normal wait after each (median 0.3 s): staleness 4 against 0."""

import tempfile
from pathlib import Path

from benchmarks.agents import TOOL_TURNS
from benchmarks.overlap import compare_staleness, parse_arguments
from benchmarks.workloads import agent_overrides, write_step_workload


def check(config, metrics):
    for row in metrics:
        is_whole = row["episode/turns_mean"] == TOOL_TURNS and row["train/loss_tokens"] == row["reply/tokens"]
        if not is_whole or row["buffer/stale"] or row["buffer/discarded"]:
            return f"step {row['step']} lost a turn or an episode"
    return None


arguments = parse_arguments(__doc__)
with tempfile.TemporaryDirectory() as scratch:
    overrides = write_step_workload(Path(scratch), arguments.tokenizer, prompts=1024)
    overrides += agent_overrides("slow_tools", turn_tokens=64, context_tokens=1024)
    compare_staleness(arguments, Path(scratch), overrides, check)
