"""The soak's two sizes, and the seeded order of their faults."""

import random
from dataclasses import dataclass
from typing import NamedTuple

PROMPTS_PER_STEP, EPOCHS, MAX_STALENESS = 2, 4, 2


class Fault(NamedTuple):
    kind: str
    """A function in `faults`."""
    how: str | None = None

    def __str__(self):
        return self.kind.replace("_", " ") + (f" ({self.how})" if self.how else "")

    @property
    def ends_the_launcher(self):
        return self.kind == "launcher_killed" or self.how in ("rows", "samples", "weights", "everywhere")


def each(kind, *hows):
    return [Fault(kind, how) for how in hows]


@dataclass(frozen=True)
class Form:
    steps: int
    engines: int
    every: int
    """Steps between checkpoints, and between evaluations."""
    faults: list[Fault]
    early_faults: int
    """So many come first, among them all that end the launcher."""
    stretch: range
    """The steps that have the other faults. One launcher runs them all, and its growth is measured there."""
    max_growth_mib: int

    @property
    def prompts(self):
        return self.steps * PROMPTS_PER_STEP // EPOCHS

    def schedule(self, seed):
        """The faults before the stretch and those in it, each with the step after which it is due."""
        rng = random.Random(seed)
        faults = rng.sample(self.faults, len(self.faults))
        faults.sort(key=lambda fault: not fault.ends_the_launcher)
        early, late = faults[: self.early_faults], faults[self.early_faults :]
        rng.shuffle(early)
        # They end in time for the last launcher to warm up before the stretch.
        early_steps = range(self.every + 2, self.stretch.start * 3 // 4)
        late_steps = self.stretch[: len(self.stretch) * 9 // 10]
        return _spread(early, early_steps, rng), _spread(late, late_steps, rng)


def _spread(faults, steps, rng):
    """One in each equal share of the steps, so that a fault has mostly landed when the next is due."""
    share = len(steps) // len(faults)
    return [(steps[place * share + rng.randrange(share)], fault) for place, fault in enumerate(faults)]


SHORT = Form(
    steps=80,
    engines=1,
    every=4,
    faults=[
        Fault("engine_killed"),
        Fault("engine_frozen"),
        Fault("reward_hanging"),
        Fault("launcher_killed", "in a step"),
        Fault("evaluator_failing", "exits"),
        *each("disk_full", "rows", "checkpoints"),
    ],
    early_faults=2,
    stretch=range(26, 62),
    max_growth_mib=32,  # Its launcher is still warming up.
)
FULL = Form(
    steps=1000,
    engines=2,
    every=10,
    faults=[
        *[Fault("engine_killed"), Fault("engine_frozen"), Fault("reward_hanging")] * 8,
        *each("launcher_killed", "in a step", "in a step", "as it saves", "twice") * 2,
        *each("evaluator_failing", "exits", "crashes", "hangs", "babbles") * 2,
        *each("disk_full", "checkpoints", "snapshots", "logs") * 2,
        *each("disk_full", "rows", "samples", "weights", "everywhere"),
    ],
    early_faults=22,
    stretch=range(460, 960),
    max_growth_mib=12,  # Caches are still filling, and two starts of an engine differ by a few MiB.
)
