"""Matrices in 8 or 4 bits, with the same values in the trainer, the updates, the engine and exports."""
