"""The quick start as a loop of your own. Run it with `python examples/custom_loop.py`."""

import random
from pathlib import Path
from statistics import fmean

import milepost

STEPS = 20


def loss(tokens):
    """Policy gradient, weighted for any weights that have moved on since sampling."""
    return -(tokens.logprobs - tokens.sampled_logprobs).exp() * tokens.advantages


config = Path(__file__).with_name("quickstart.toml")
with milepost.Workbench(config, ["run.dir=runs/custom", f"run.steps={STEPS}"]) as bench:
    for step in range(bench.steps, STEPS):
        groups = bench.sample(random.Random(step).sample(bench.examples, 8))
        episodes = [episode for group in groups for episode in group.scored]
        advantages = [reward - fmean(group.rewards) for group in groups for reward in group.rewards]
        bench.forward_backward(episodes, advantages, loss)
        bench.step({"reward/mean": fmean(episode.score.reward for episode in episodes)})
        bench.sync()
    bench.save("runs/custom-model")
