"""What a run shows and what it leaves behind."""

from milepost.observe.progress import Progress
from milepost.observe.run_folder import RunFolder

__all__ = ["Progress", "RunFolder"]
