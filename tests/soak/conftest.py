"""Runs the soak once, for all of its checks. `SOAK_SEED` chooses another order of faults."""

import os
import time
from itertools import product
from typing import NamedTuple

import pytest

from tests.soak import faults
from tests.soak.forms import FULL, SHORT, Fault
from tests.soak.namespace import namespace_around
from tests.soak.run import SoakedRun
from tests.soak.usage import PARTS, Reading, Usage, read_usage

_FAULTS_BETWEEN_READINGS = 6


class Soak(NamedTuple):
    run: SoakedRun
    landed: list[Fault]
    readings: list[Reading]
    """From the start of the stretch to its end."""


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(SHORT, id="short", marks=pytest.mark.integration),
        pytest.param(FULL, id="full", marks=pytest.mark.long),
    ],
)
def soak(request, tmp_path_factory):
    form, seed, home = request.param, int(os.environ.get("SOAK_SEED", 0)), tmp_path_factory.mktemp("soak")
    began, (early, late) = time.monotonic(), form.schedule(seed)
    with namespace_around(home / "run") as namespace, SoakedRun(form, seed, home, namespace) as run:
        print(f"\nSoaking {form.steps} steps with seed {seed}")
        run.wait_until(lambda: list(run.folder.glob("checkpoints/*[0-9]")))  # So that each launcher resumes.
        landed = [inject(run, step, fault) for step, fault in early]
        readings = [read_after(run, form.stretch.start)]
        for number, (step, fault) in enumerate(late, 1):
            landed.append(inject(run, step, fault))
            if number % _FAULTS_BETWEEN_READINGS == 0:
                readings.append(read_usage(run))
        readings.append(read_after(run, form.stretch.stop))
        assert run.wait_for_exit() == 0, run.launcher.output
        soak = Soak(run, landed, readings)
        print_summary(soak, time.monotonic() - began)
        yield soak


def inject(run, step, fault):
    run.wait_for_step(step)
    print(f"step {run.step()}, {fault}: ", end="", flush=True)
    print(getattr(faults, fault.kind)(run, fault.how))
    return fault


def read_after(run, step):
    run.wait_for_step(step)
    return read_usage(run)


def print_summary(soak, seconds):
    run = soak.run
    evals, repeated = run.rows("evals.jsonl"), [row for row in run.rows("superseded.jsonl") if "loss" in row]
    print(f"{len(soak.landed)} faults and {len(run.outputs)} launchers in {seconds:.0f} s")
    print(f"{len(run.rows('metrics.jsonl'))} steps, and {len(repeated)} that a resume ran again")
    print(f"{len(evals)} evaluations, of which {sum('skipped' in row for row in evals)} were skipped")
    print_row("step", [reading.step for reading in soak.readings])
    for part, measure in product(PARTS, Usage._fields):
        print_row(f"{part} {measure}", [getattr(getattr(each, part), measure) for each in soak.readings])


def print_row(label, numbers):
    print(f"{label:<28}" + "".join(f"{number:>8}" for number in numbers))
