"""What a run's config does not say, and its warnings and diagnoses depend on."""

from typing import NamedTuple


class Traits(NamedTuple):
    is_exact: bool
    """Whether its sampled and trained log-probabilities should be equal."""
    has_prefix_cache: bool = True
    shares_its_process: bool = False
    """As one of several adapters, which can have no more engines or ranks."""
