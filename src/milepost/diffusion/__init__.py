"""Image and video models: their own trace, sampler and losses, for the loop that trains language models.

Rewards' processes import `trace`, so this file imports nothing.
"""
