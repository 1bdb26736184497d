"""The embedded engine, which runs the trainer's own decoder."""

from milepost.engines.native.engine import NativeEngine

__all__ = ["NativeEngine"]
