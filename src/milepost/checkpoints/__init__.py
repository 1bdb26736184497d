"""Saving a run as it goes, resuming it, and exporting a saved step."""

from milepost.checkpoints.checkpoint import Export
from milepost.checkpoints.checkpointer import Checkpointer
from milepost.checkpoints.export import export_run
from milepost.checkpoints.start import Start, find_start

__all__ = ["Checkpointer", "Export", "Start", "export_run", "find_start"]
