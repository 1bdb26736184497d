"""Engines draw tokens."""

from milepost.engines.protocol import Completion, Engine, EngineLost, Request, Sampling

__all__ = ["Completion", "Engine", "EngineLost", "Request", "Sampling"]
