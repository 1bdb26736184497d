"""Evaluation by a user's function or command, in a process of its own."""

from milepost.evaluation.external.check import check_external
from milepost.evaluation.external.measure import External

__all__ = ["External", "check_external"]
