"""The mapping between Hugging Face's weights and a rank's tensors. It serves reading and writing alike."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor


class Box(NamedTuple):
    """A rectangle of a weight. A vector is one column, and stacked matrices lie one under another."""

    name: str
    rows: range
    columns: range

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def of(self, whole: Tensor) -> Tensor:
        """A view, if `whole` is contiguous."""
        matrix = whole.reshape(-1, width_of(whole))
        return matrix[self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]


class Part(NamedTuple):
    """A box whose values lie in a rank's tensor, row after row."""

    box: Box
    tensor: Tensor
    first: int
    """Where they start among the tensor's elements."""

    @property
    def values(self) -> Tensor:
        return self.of(self.tensor)

    def of(self, tensor: Tensor) -> Tensor:
        """Of any tensor that is shaped like its own. A vector's part stays a vector, which does not decay."""
        values = tensor.detach().view(-1)[self.first : self.first + self.box.size]
        return values.view(len(self.box.rows), -1) if tensor.ndim > 1 else values

    def within(self, elements: range) -> Iterator["Part"]:
        """What it has of these elements of its tensor: the end of a row, whole rows, and the start of one."""
        (name, rows, columns), width = self.box, len(self.box.columns)
        start, stop = max(elements.start - self.first, 0), min(elements.stop - self.first, self.box.size)
        while start < stop:
            row, column = divmod(start, width)
            height = 1 if column else max(1, (stop - start) // width)
            box = Box(name, rows[row : row + height], columns[column : column + stop - start])
            yield Part(box, self.tensor, self.first + start)
            start += box.size


def width_of(tensor: Tensor) -> int:
    return tensor.shape[-1] if tensor.ndim > 1 else 1
