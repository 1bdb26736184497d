"""Builds a run's parts from its config. Whatever can be refused is refused before any weights load."""

from milepost.assembly.kinds import assemble, evaluate_model
from milepost.assembly.restarts import Restarts
from milepost.assembly.run import Run

__all__ = ["Restarts", "Run", "assemble", "evaluate_model"]
