"""Megatron Core: each rank holds its own layers, heads and experts for good, and activations travel."""
