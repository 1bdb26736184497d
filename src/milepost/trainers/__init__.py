"""Trainers turn traces and a loss into new weights."""

from milepost.trainers.device import DeviceTrainer
from milepost.trainers.protocol import Backward, Snapshot, Trainable, Trainer, Update
from milepost.trainers.snapshots import Position, SavedState

__all__ = [
    "Backward",
    "DeviceTrainer",
    "Position",
    "SavedState",
    "Snapshot",
    "Trainable",
    "Trainer",
    "Update",
]
