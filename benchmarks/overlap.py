"""Times one workload at staleness 4 against 0, in trained tokens a second."""

import argparse
import shlex
import statistics
import sys

from benchmarks.compare import WARM_UP_STEPS, describe_machine, read_metrics, train_here
from benchmarks.workloads import SMOLLM2
from milepost.config import load_config


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tokenizer", default=SMOLLM2, help="a hub name or folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--synchronous-steps", type=int, default=7, help="0 leaves that run out")
    parser.add_argument("variants", nargs="*", default=[""], help="overrides for one asynchronous run each")
    return parser.parse_args()


def compare_staleness(arguments, folder, overrides, check):
    """`check(config, metrics)` says what is missing from a run, if anything is."""

    def measure(run, *more):
        train_here(f"run.dir={run}", *overrides, *more)
        metrics, config = read_metrics(run), load_config(run / "config.toml")
        if missing := check(config, metrics):
            sys.exit(missing)
        if any(
            row["logprob_gap/max"] or row["staleness/max"] > config.schedule.max_staleness for row in metrics
        ):
            sys.exit("a step has a log-probability gap, or is past the staleness limit")
        return metrics

    lines, baseline = [], None
    if steps := arguments.synchronous_steps:
        metrics = measure(folder / "synchronous", f"run.steps={steps}")
        baseline = _tokens_per_second(metrics[WARM_UP_STEPS:])
        lines.append(_describe("staleness 0", metrics[WARM_UP_STEPS:]))
    for number, variant in enumerate(arguments.variants):
        # Every step counts: leaving out the first would credit the rest with the work done during it.
        settings = [f"run.steps={arguments.steps}", "schedule.max_staleness=4", *shlex.split(variant)]
        metrics = measure(folder / str(number), *settings)
        lines.append(_describe(f"staleness 4 {variant}".strip(), metrics))
        if baseline:
            lines.append(f"  {_tokens_per_second(metrics) / baseline:.2f}x as fast, with no episode dropped")
        print("", describe_machine(folder / str(number)), *lines, sep="\n", flush=True)


def _tokens_per_second(metrics):
    """Over all these steps, because asynchronous ones come in bursts, which a median would flatter."""
    return sum(row["reply/tokens"] for row in metrics) / sum(row["time/step"] for row in metrics)


def _describe(name, metrics):
    def mean(key):
        return statistics.fmean(row[key] for row in metrics)

    def over_time(key):
        return statistics.fmean([row[key] for row in metrics], [row["time/step"] for row in metrics])

    return (
        f"{name}: {mean('time/step'):.2f} s a step (mean of {len(metrics)}), "
        f"{_tokens_per_second(metrics):.0f} tokens/s\n"
        f"  {over_time('time/concurrency'):.0f} episodes at once, "
        f"rollout idle {over_time('time/rollout_idle_share'):.0%}, "
        f"trainer idle {over_time('time/trainer_idle_share'):.0%}, training {mean('time/train'):.2f} s, "
        f"pause {1000 * mean('time/pause'):.0f} ms, staleness {mean('staleness/mean'):.1f}\n"
        f"  logprob_gap/max 0.0 over {sum(row['logprob_gap/tokens'] for row in metrics)} tokens"
    )
