import random
from fractions import Fraction

import pytest

from milepost.data import Order, example_at
from milepost.data.order import turn_at


def two_epochs(seed):
    return [example_at(position, 50, seed) for position in range(100)]


def test_each_epoch_is_a_fresh_permutation():
    epochs, indices = zip(*two_epochs(seed=0), strict=True)
    assert epochs == (0,) * 50 + (1,) * 50
    assert sorted(indices[:50]) == sorted(indices[50:]) == list(range(50))
    assert indices[:50] != indices[50:]


def test_the_seed_decides_the_order():
    first, again, other = map(two_epochs, (1, 1, 2))
    assert first == again != other


def test_no_examples_is_an_error():
    with pytest.raises(ValueError, match="at least one"):
        example_at(0, count=0, seed=0)


@pytest.mark.parametrize("seed", range(10))
def test_turns_are_those_of_sorting_every_datasets_times(seed):
    rng = random.Random(seed)
    weights = [rng.choice([1, 1, 3, 0.1, rng.uniform(0.01, 9)]) for _ in range(rng.randint(1, 7))]
    times = [(Fraction(2 * n + 1) / Fraction(w), d, n) for d, w in enumerate(weights) for n in range(200)]
    assert [turn_at(position, weights) for position in range(200)] == [t[1:] for t in sorted(times)[:200]]


def test_each_dataset_goes_through_epochs_of_its_own():
    taken = list(map(Order(["abc", "XYZUVW"], [3, 1], seed=0).at, range(24)))
    assert all(sum(row.islower() for _, row in taken[n : n + 4]) == 3 for n in range(21))
    assert set(taken) == {(epoch, row) for epoch in range(6) for row in "abc"} | {
        (0, row) for row in "XYZUVW"
    }
