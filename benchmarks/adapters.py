"""Four small LoRA runs in turn, against the same four as adapters of one run."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.compare import WARM_UP_STEPS, describe_machine, read_metrics, train_here
from benchmarks.workloads import QWEN3_0_6B, SMOLLM2, write_step_workload

ADAPTERS = "abcd"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokenizer", default=SMOLLM2, help="a hub name or folder")
parser.add_argument("--layers", type=int, default=QWEN3_0_6B["num_hidden_layers"])
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
arguments = parser.parse_args()


def train(*overrides):
    return train_here(*common, *overrides)


def total(rows, name):
    return sum(row[name] for row in rows)


def parts(rows):
    return ", ".join(
        f"{name} {total(rows, f'time/{name}') / len(rows):.2f} s" for name in ("rollout", "train", "update")
    )


with tempfile.TemporaryDirectory() as scratch:
    folder, shape = Path(scratch), QWEN3_0_6B | {"num_hidden_layers": arguments.layers}
    common = write_step_workload(folder, arguments.tokenizer, prompts=64, tokens=128, shape=shape)
    common += [
        "lora.rank=16",
        "rollout.prompts_per_step=2",
        f"run.steps={arguments.steps}",
        *arguments.overrides,
    ]
    alone = [train(f"run.seed={seed}", f"run.dir={folder / name}") for seed, name in enumerate(ADAPTERS)]
    train(
        f"run.dir={folder / 'all'}",
        *(f"adapters.{name}.run.seed={seed}" for seed, name in enumerate(ADAPTERS)),
    )
    together = [folder / "all" / name for name in ADAPTERS]

    weights = [
        [(run / "final/adapter_model.safetensors").read_bytes() for run in runs] for runs in (alone, together)
    ]
    if weights[0] != weights[1]:
        sys.exit("The adapters did not end as they do alone")
    rows = [row for run in alone for row in read_metrics(run)[WARM_UP_STEPS:]]
    in_turn = total(rows, "reply/tokens") / total(rows, "time/step")
    # They start at the same moment, so the slowest one's steps span the whole.
    each = list(map(read_metrics, together))
    at_once = sum(total(own, "reply/tokens") for own in each) / max(total(own, "time/step") for own in each)
    mixed = [row for own in each for row in own]
    gap = max(row["logprob_gap/max"] for row in mixed)
    print(f"\n{describe_machine(alone[0])}\nIn turn: {in_turn:,.0f} tokens a second; {parts(rows)}")
    print(f"Together: {at_once:,.0f} tokens a second; {parts(mixed)}")
    print(f"That is {at_once / in_turn:.2f}x, with the same weights and a logprob_gap/max of {gap}")
