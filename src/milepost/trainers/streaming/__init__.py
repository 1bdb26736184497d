"""Optimizer state that lies elsewhere than on the device, or in bf16, and passes through in buckets."""
