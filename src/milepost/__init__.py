"""Reinforcement-learning post-training that trains on exactly what it sampled."""
