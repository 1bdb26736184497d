"""External evaluators: a function, and as a program one that fails, then hangs, then answers."""

import sys
import time


def norm_after_step_4(folder):
    from safetensors.numpy import load_file

    metrics = folder.parents[1] / "metrics.jsonl"
    while not metrics.exists() or metrics.read_text().count("\n") < 4:
        time.sleep(0.02)
    return {"norm": float(load_file(folder / "model.safetensors")["model.norm.weight"].sum())}


if __name__ == "__main__":
    step = int(sys.argv[1][-6:])
    if step == 0:
        sys.exit("the benchmark is broken")
    time.sleep(1000 * (step == 2))
    print("loading...\n0.25")
