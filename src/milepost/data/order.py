"""The order in which a run takes its examples."""

import functools

import numpy as np
from numpy.typing import NDArray


def example_at(position: int, count: int, seed: int) -> tuple[int, int]:
    """The epoch and index at a position of the endless order. Only the seed decides it."""
    if count < 1:
        raise ValueError("an epoch holds at least one example")
    epoch, place = divmod(position, count)
    return epoch, int(_shuffle(count, seed, epoch)[place])


@functools.lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)
