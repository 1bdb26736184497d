"""Trainers turn traces and a loss into new weights."""

from milepost.trainers.device import DeviceTrainer
from milepost.trainers.protocol import Backward, Loss, Trainer, TrainerState, Update

__all__ = ["Backward", "DeviceTrainer", "Loss", "Trainer", "TrainerState", "Update"]
