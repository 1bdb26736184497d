"""Passes over denoising steps, on the weights, optimizers and ranks of `trainers`."""
