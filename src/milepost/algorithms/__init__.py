"""Advantages and losses, as pure functions."""

from milepost.algorithms.advantages import group_advantages
from milepost.algorithms.losses import clipped_policy_loss

__all__ = ["clipped_policy_loss", "group_advantages"]
