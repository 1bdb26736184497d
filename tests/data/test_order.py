import pytest

from milepost.data import example_at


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
