"""Builds the run of a diffusion model, from the parts that a language model's has too."""
