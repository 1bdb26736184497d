"""The rollout engine: in the run's own process, or behind a server in one of its own."""
