"""`step` with log-normal reply lengths (median 256, sigma 1, cap 4,096): staleness 4 against 0."""

import argparse
import shlex
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.compare import WARM_UP_STEPS, describe_machine, read_metrics, run_module
from benchmarks.long_tail import reply_tokens
from benchmarks.workloads import SMOLLM2, write_step_workload
from milepost.config import load_config
from milepost.data import example_at
from milepost.schedule.rollout import sample_seed

CONFIG = Path(__file__).with_name("step.toml")
PROMPTS, CAP_TOKENS = 1024, 4096


def measure(run, overrides):
    took = run_module("benchmarks.long_tail", "train", CONFIG, f"run.dir={run}", *overrides)
    metrics, config = read_metrics(run), load_config(run / "config.toml")
    trained, drawn = sum(row["train/loss_tokens"] for row in metrics), expected_tokens(config)
    if trained != drawn:
        sys.exit(f"{trained} tokens were trained, but the run's episodes have {drawn}")
    if any(row["logprob_gap/max"] or row["staleness/max"] > config.schedule.max_staleness for row in metrics):
        sys.exit("a step has a log-probability gap, or is past the staleness limit")
    return metrics, took - sum(row["time/step"] for row in metrics)


def expected_tokens(config):
    """Of every sample of the first prompts, so that one dropped or cut episode shows."""
    positions = range(config.run.steps * config.rollout.prompts_per_step)
    return sum(
        reply_tokens(sample_seed(config.run.seed, str(index), epoch, sample), CAP_TOKENS)
        for epoch, index in (example_at(position, PROMPTS, config.run.seed) for position in positions)
        for sample in range(config.rollout.samples_per_prompt)
    )


def tokens_per_second(metrics):
    """Over all these steps, because asynchronous ones come in bursts, which a median would flatter."""
    return sum(row["reply/tokens"] for row in metrics) / sum(row["time/step"] for row in metrics)


def describe(name, metrics, start_up_s):
    def mean(key):
        return statistics.fmean(row[key] for row in metrics)

    def over_time(key):
        return statistics.fmean([row[key] for row in metrics], [row["time/step"] for row in metrics])

    return (
        f"{name}: {mean('time/step'):.2f} s a step (mean of {len(metrics)}), "
        f"{tokens_per_second(metrics):.0f} tokens/s, start-up and exit {start_up_s:.0f} s\n"
        f"  {over_time('time/concurrency'):.0f} episodes at once, "
        f"rollout idle {over_time('time/rollout_idle_share'):.0%}, "
        f"trainer idle {over_time('time/trainer_idle_share'):.0%}, "
        f"pause {1000 * mean('time/pause'):.0f} ms, staleness {mean('staleness/mean'):.1f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=SMOLLM2, help="a hub name or folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--synchronous-steps", type=int, default=7, help="0 leaves that run out")
    parser.add_argument("variants", nargs="*", default=[""], help="overrides for one asynchronous run each")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder, lines, baseline = Path(scratch), [], None
        overrides = write_step_workload(folder, arguments.tokenizer, PROMPTS)
        overrides.append(f"rollout.max_new_tokens={CAP_TOKENS}")
        if steps := arguments.synchronous_steps:
            metrics, start_up_s = measure(folder / "synchronous", [*overrides, f"run.steps={steps}"])
            baseline = tokens_per_second(metrics[WARM_UP_STEPS:])
            lines.append(describe("staleness 0", metrics[WARM_UP_STEPS:], start_up_s))
        overrides += [f"run.steps={arguments.steps}", "schedule.max_staleness=4"]
        for number, variant in enumerate(arguments.variants):
            # Every step counts: leaving out the first would credit the rest with the work done during it.
            metrics, start_up_s = measure(folder / str(number), [*overrides, *shlex.split(variant)])
            lines.append(describe(f"staleness 4 {variant}".strip(), metrics, start_up_s))
            if baseline:
                lines.append(
                    f"  {tokens_per_second(metrics) / baseline:.2f}x as fast, with no episode dropped"
                )
            print("", describe_machine(folder / str(number)), *lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
