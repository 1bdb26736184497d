"""Engines draw tokens."""

from milepost.engines.protocol import Completion, Engine, Request, Sampling

__all__ = ["Completion", "Engine", "Request", "Sampling"]
