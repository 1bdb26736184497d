"""Trainers turn traces and a loss into new weights."""

from milepost.trainers.device import DeviceTrainer
from milepost.trainers.protocol import Backward, Loss, Snapshot, Trainable, Trainer, Update
from milepost.trainers.snapshots import Position, SavedState

__all__ = [
    "Backward",
    "DeviceTrainer",
    "Loss",
    "Position",
    "SavedState",
    "Snapshot",
    "Trainable",
    "Trainer",
    "Update",
]
