"""`step` with log-normal reply lengths (median 256, sigma 1, cap 4,096): staleness 4 against 0."""

import dataclasses
import random
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.overlap import compare_staleness, parse_arguments
from benchmarks.workloads import write_step_workload
from milepost.data import example_at
from milepost.engines.fleet import Fleet
from milepost.schedule.rollouts import sample_seed

PROMPTS, CAP_TOKENS = 1024, 4096
MEDIAN_TOKENS, SIGMA = 256, 1.0


def reply_tokens(seed, cap):
    """A random model would give no such lengths by itself."""
    return max(1, min(cap, round(MEDIAN_TOKENS * random.Random(seed).lognormvariate(0, SIGMA))))


def generate_drawn_length(fleet, request, placement=None, generate=Fleet.generate):
    """Below the scheduler and the router, which learn a reply's length only when it ends."""
    length = reply_tokens(request.seed, request.sampling.max_new_tokens)
    sampling = dataclasses.replace(request.sampling, max_new_tokens=length, stop_tokens=frozenset())
    return generate(fleet, dataclasses.replace(request, sampling=sampling), placement)


def check(config, metrics):
    """Counts every sample of the first prompts, so that one dropped or cut episode shows."""
    positions = range(config.run.steps * config.rollout.prompts_per_step)
    drawn = sum(
        reply_tokens(sample_seed(config.run.seed, str(index), epoch, sample), CAP_TOKENS)
        for epoch, index in (example_at(position, PROMPTS, config.run.seed) for position in positions)
        for sample in range(config.rollout.samples_per_prompt)
    )
    trained = sum(row["train/loss_tokens"] for row in metrics)
    return trained != drawn and f"{trained} tokens were trained, but the run's episodes have {drawn}"


arguments = parse_arguments(__doc__)
with tempfile.TemporaryDirectory() as scratch, mock.patch.object(Fleet, "generate", generate_drawn_length):
    overrides = write_step_workload(Path(scratch), arguments.tokenizer, PROMPTS)
    overrides.append(f"rollout.max_new_tokens={CAP_TOKENS}")
    compare_staleness(arguments, Path(scratch), overrides, check)
