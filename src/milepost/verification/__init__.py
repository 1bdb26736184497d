"""Whether a model is safe to train here, found by putting it through the real engine and trainer."""

from milepost.verification.run import verify

__all__ = ["verify"]
