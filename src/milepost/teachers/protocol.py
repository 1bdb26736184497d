"""What the rest of a run knows of a teacher."""

from collections.abc import Sequence
from typing import Protocol

from milepost.models import TokenScores, Wanted
from milepost.trace import Trace


class Teacher(Protocol):
    @property
    def vocab_size(self) -> int:
        """It is given no id beyond these. Its head may be padded to another size than the student's."""

    async def score(self, traces: Sequence[Trace], wanted: Wanted) -> TokenScores:
        """In a trainer's order. Entropies need not be given. Raises RunError."""
