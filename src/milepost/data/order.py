"""The order in which a run takes its examples."""

import itertools
from collections.abc import Iterator

import numpy as np


def shuffled_epochs(count: int, seed: int) -> Iterator[tuple[int, int]]:
    """Endless (epoch, index) pairs. An epoch's order depends on nothing but the seed and its number."""
    if count < 1:
        raise ValueError("an epoch holds at least one example")
    return (
        (epoch, int(index))
        for epoch in itertools.count()
        for index in np.random.default_rng([seed, epoch]).permutation(count)
    )
