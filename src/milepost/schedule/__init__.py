"""The two halves of a step: rolling out groups, and learning from them."""

from milepost.schedule.learner import Learner, Lesson
from milepost.schedule.rollout import Rollout

__all__ = ["Learner", "Lesson", "Rollout"]
