"""docs/combinations.md agrees with itself, and the runs hold all that it allows."""

from itertools import combinations

from tests.combinations.covering import PLAIN_ROWS, RAY_ROWS, SGLANG_ROWS, can_run, pairs_in
from tests.combinations.page import (
    ALLOWED_IN_PART,
    ALLOWED_PAIRS,
    FEATURES,
    IDLE_UNDER,
    NEVER_RUN,
    NOT_WITH,
    REFUSED_THREES,
)


def test_each_refused_pair_is_in_both_its_rows():
    listed = {(feature, other) for feature in FEATURES for other in NOT_WITH[feature]}
    assert listed == {(other, feature) for feature, other in listed}


def test_the_other_tables_hold_only_allowed_pairs():
    idle = [{feature, other} for feature, others in IDLE_UNDER.items() for other in others]
    for features in [*idle, *ALLOWED_IN_PART, *REFUSED_THREES, *NEVER_RUN]:
        assert set(map(frozenset, combinations(features, 2))) <= set(ALLOWED_PAIRS)


def test_every_allowed_pair_is_in_a_run_unless_it_is_said_never_to_have_run():
    rows = [*PLAIN_ROWS, *SGLANG_ROWS, *RAY_ROWS]
    assert all(map(can_run, rows))
    assert set().union(*map(pairs_in, rows)) == set(ALLOWED_PAIRS) - set(NEVER_RUN)
