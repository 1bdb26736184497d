"""Users' files to Examples, and the order in which a run takes them."""

from milepost.data.dataset import Dataset, read_examples
from milepost.data.order import Order, example_at
from milepost.data.skipped import Skipped, describe_skipped

__all__ = ["Dataset", "Order", "Skipped", "describe_skipped", "example_at", "read_examples"]
