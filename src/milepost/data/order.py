"""The order in which a run takes its examples."""

import functools
import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from milepost.config.datasets import MAX_DATASETS

T = TypeVar("T")


@dataclass(frozen=True)
class Order(Generic[T]):
    """An endless one over several datasets, each of which goes through its own epochs."""

    datasets: Sequence[Sequence[T]]
    weights: Sequence[float]
    seed: int

    def at(self, position: int) -> tuple[int, T]:
        """With its epoch."""
        number, own_position = turn_at(position, self.weights)
        epoch, index = example_at(own_position, len(self.datasets[number]), self.seed, number)
        return epoch, self.datasets[number][index]


def turn_at(position: int, weights: Sequence[float]) -> tuple[int, int]:
    """Whose turn it is, and how many it has had. Turns are dealt as Sainte-Laguë's method deals seats.

    A dataset's turn `n` falls at time `(n + 1/2) / weight`. So every batch has nearly the weights' shares.
    """
    exact, half = list(map(Fraction, weights)), Fraction(1, 2)
    shortly_before = max(0, position - len(exact)) / sum(exact)
    counts = [math.ceil(shortly_before * weight - half) for weight in exact]
    turns = [
        ((count + half) / weight, n) for n, (count, weight) in enumerate(zip(counts, exact, strict=True))
    ]
    heapq.heapify(turns)
    for _ in range(position - sum(counts)):
        time, number = turns[0]
        counts[number] += 1
        heapq.heapreplace(turns, (time + 1 / exact[number], number))
    return turns[0][1], counts[turns[0][1]]


def example_at(position: int, count: int, seed: int, dataset: int = 0) -> tuple[int, int]:
    """The epoch and index at a position of the endless order. Only the seed decides it."""
    if count < 1:
        raise ValueError("an epoch holds at least one example")
    epoch, place = divmod(position, count)
    return epoch, int(_shuffle(count, seed, epoch, dataset)[place])


@functools.lru_cache(maxsize=2 * MAX_DATASETS)
def _shuffle(count: int, seed: int, epoch: int, dataset: int) -> NDArray[np.int32]:
    return np.random.default_rng([seed, epoch, dataset]).permutation(count).astype(np.int32)
