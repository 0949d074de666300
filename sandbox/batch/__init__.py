"""Run many tasks, each in its own sandbox, on this machine or on a Ray cluster."""
