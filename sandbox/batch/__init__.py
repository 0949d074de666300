"""Many tasks, each in its own sandbox."""
