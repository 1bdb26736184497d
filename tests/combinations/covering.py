"""A few sets of features that hold every allowed pair between them. Each becomes a run."""

from itertools import combinations

from tests.combinations.page import (
    ALLOWED_PAIRS,
    FEATURES,
    IDLE_UNDER,
    NEVER_RUN,
    REFUSED_PAIRS,
    REFUSED_THREES,
    named,
)

_IMPLIED = {
    named("Several adapters"): "LoRA",
    named("Images"): "Other models",
    named("Megatron Core, Other models"): "Experts",
}
_IMPOSSIBLE = [*REFUSED_PAIRS, *REFUSED_THREES, *NEVER_RUN]


def with_implied(features):
    for causes, implied in _IMPLIED.items():
        if causes <= features:
            features |= {implied}
    return features


def can_run(features):
    return not any(impossible <= features for impossible in _IMPOSSIBLE)


def acting(features):
    """A replay's features all act, in the run that it repeats."""
    return features - IDLE_UNDER["SFT"] if "SFT" in features else features


def pairs_in(features):
    """One that SFT leaves idle meets nothing but SFT."""
    pairs = {frozenset(pair) for pair in combinations(acting(features), 2)}
    return pairs | {frozenset(("SFT", idle)) for idle in features - acting(features)}


def _grown(features, missing, choices):
    """Takes the feature that brings the most missing pairs, for as long as one brings any."""

    def gain(candidate):
        return len(pairs_in(candidate) & missing)

    larger = filter(can_run, (with_implied(features | {choice}) for choice in choices))
    best = max([features, *larger], key=gain)
    return features if best == features else _grown(best, missing, choices)


def _cover(choices, earlier_rows):
    """Rows for those pairs of the choices that the earlier ones lack."""
    covered = set().union(*map(pairs_in, earlier_rows))
    wanted = [pair for pair in ALLOWED_PAIRS if pair <= set(choices) and pair not in NEVER_RUN]
    rows = []
    while missing := [pair for pair in wanted if pair not in covered]:
        rows.append(_grown(with_implied(missing[0]), set(missing), choices))
        covered |= pairs_in(rows[-1])
    return rows


# No other pair may depend on a row that needs an environment of its own.
PLAIN_ROWS = _cover([feature for feature in FEATURES if feature not in ("SGLang", "Ray")], [])
SGLANG_ROWS = _cover([feature for feature in FEATURES if feature != "Ray"], PLAIN_ROWS)
RAY_ROWS = _cover(FEATURES, PLAIN_ROWS + SGLANG_ROWS)
