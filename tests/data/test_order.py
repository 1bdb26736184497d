from itertools import islice

import pytest

from milepost.data import shuffled_epochs


def test_each_epoch_is_a_fresh_permutation():
    epochs, indices = zip(*islice(shuffled_epochs(50, seed=0), 100), strict=True)
    assert epochs == (0,) * 50 + (1,) * 50
    assert sorted(indices[:50]) == sorted(indices[50:]) == list(range(50))
    assert indices[:50] != indices[50:]


def test_the_seed_decides_the_order():
    first, again, other = (list(islice(shuffled_epochs(50, seed), 100)) for seed in (1, 1, 2))
    assert first == again != other


def test_no_examples_is_an_error_rather_than_an_endless_wait():
    with pytest.raises(ValueError, match="at least one"):
        shuffled_epochs(0, seed=0)
