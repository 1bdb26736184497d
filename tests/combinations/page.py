"""What docs/combinations.md says. A set of features is a frozenset of their names there."""

import re
from itertools import combinations

from tests.support.runs import REPOSITORY

_PAGE = (REPOSITORY / "docs/combinations.md").read_text()


def _table(heading):
    """Its rows, as lists of cells without their links."""
    section = _PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    lines = [re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", line) for line in section.splitlines() if line[:1] == "|"]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def named(cell):
    return frozenset(filter(None, cell.split(", ")))


NOT_WITH = {feature: named(others) for feature, _, others, _ in _table("Features")}
FEATURES = list(NOT_WITH)
IDLE_UNDER = {feature: named(idle) for feature, idle, _ in _table("Accepted without effect")}
ALLOWED_IN_PART = [named(features) for features, _ in _table("Allowed in part")]
REFUSED_THREES = [named(features) for features, _ in _table("Refused in threes")]
NEVER_RUN = [named(features) for features, _ in _table("Allowed, and never run")]
ALLOWED_PAIRS = [frozenset((a, b)) for a, b in combinations(FEATURES, 2) if b not in NOT_WITH[a]]
REFUSED_PAIRS = [frozenset((a, b)) for a, b in combinations(FEATURES, 2) if b in NOT_WITH[a]]


def name_of(features):
    """For a test's id."""
    return "+".join(feature.lower().replace(" ", "_") for feature in FEATURES if feature in features)
