"""What the policy is asked to do, and how its episodes are scored."""

from milepost.tasks.health import RewardHealth
from milepost.tasks.loading import needs_labels
from milepost.tasks.pool import RewardPool

__all__ = ["RewardHealth", "RewardPool", "needs_labels"]
