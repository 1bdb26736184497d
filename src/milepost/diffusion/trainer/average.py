"""DiffusionNFT's sampling policy: a moving average of the master weights.

It is what engines are sent, and so what is evaluated and exported. A checkpoint holds it as its model, with
the masters beside the moments.
"""

from milepost.trainers.columns import Column, Resident
from milepost.trainers.optimizer import Optimizer


class Average:
    def __init__(self, optimizer: Optimizer) -> None:
        self._masters: Column = optimizer.masters
        self.column = Resident([gradient.clone() for gradient in optimizer.gradients])
        self.follow(0.0)

    def follow(self, decay: float) -> None:
        for own, master in zip(self.column.tensors, self._masters.tensors, strict=True):
            own.lerp_(self._masters.read(master).to(own.device), 1 - decay)
