"""The embedded engine, which runs the trainer's own model."""

from milepost.engines.native.engine import NativeEngine, plan_cache_tokens
from milepost.engines.native.runner import cache_bytes_per_token

__all__ = ["NativeEngine", "cache_bytes_per_token", "plan_cache_tokens"]
