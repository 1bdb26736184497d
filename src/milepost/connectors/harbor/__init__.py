"""Harbor's task folders, played in Milepost's sandboxes. Only `HarborTrials` needs the harbor package."""

from milepost.connectors.harbor.tasks import HarborTasks
from milepost.connectors.harbor.trials import HarborTrials

__all__ = ["HarborTasks", "HarborTrials"]
