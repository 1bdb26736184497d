"""Users' files to Examples, and the order in which a run takes them."""

from milepost.data.dataset import Dataset, read_examples
from milepost.data.order import shuffled_epochs
from milepost.data.skipped import Skipped, describe_skipped

__all__ = ["Dataset", "Skipped", "describe_skipped", "read_examples", "shuffled_epochs"]
